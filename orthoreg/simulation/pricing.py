"""Simulated pricing data with known effects, for examples."""

import numpy as np
import pandas as pd

PRICE_EFFECT = -2.0
ELASTICITIES = {"budget": -3.2, "classic": -2.6, "premium": -2.0}
CROSS_ELASTICITY = 0.4
CATEGORIES = {"drinks": -2.8, "snacks": -2.0, "cleaning": -1.4, "pets": -0.8}


def pricing_data(n: int = 2000, seed: int = 0, *, curved: bool = False) -> pd.DataFrame:
    """Simulate demand for one product, whose price rises when demand is high.

    The true effect of ``price`` on ``demand`` is −2. Prices carry random discounts,
    so their noise is not Gaussian.

    Parameters
    ----------
    n : int
        The number of rows.
    seed : int
        The random seed.
    curved : bool
        Make the confounding nonlinear: the product sells best at middle incomes.

    Returns
    -------
    DataFrame
        ``demand``, ``price``, ``season``, ``income``, ``rival_price`` and ``holiday``.
    """
    rng = np.random.default_rng(seed)
    season = rng.integers(4, size=n)
    income, rival = rng.normal(50, 10, n), rng.normal(12, 1.5, n)
    holiday = rng.random(n) < 0.1
    appeal = np.array([0, 1, 3, 1.5])[season] + 0.08 * (income - 50) + 2 * holiday
    appeal += curved * 3 * np.exp(-(((income - 50) / 10) ** 2))
    discount = rng.choice([0, 0.5, 2, 4], n, p=[0.65, 0.2, 0.1, 0.05])
    price = (8 + 0.7 * appeal + 0.3 * rival - discount + rng.normal(0, 0.3, n)).round(2)
    demand = 50 + PRICE_EFFECT * price + 4 * appeal + rival + rng.normal(0, 2, n)
    return pd.DataFrame(
        {
            "demand": demand.round(1),
            "price": price,
            "season": np.array(["winter", "spring", "summer", "autumn"])[season],
            "income": income.round(1),
            "rival_price": rival.round(2),
            "holiday": holiday,
        }
    )


def scanner_data(stores: int = 40, weeks: int = 60, seed: int = 0) -> pd.DataFrame:
    """Simulate weekly sales of three brands in a chain of stores.

    The own-price elasticities are −3.2 (budget), −2.6 (classic) and −2.0 (premium),
    and each brand's elasticity to each other brand's price is 0.4. Prices and demand
    share store and week effects, and both have shocks common to a brand's week.

    Parameters
    ----------
    stores, weeks : int
        The size of the panel.
    seed : int
        The random seed.

    Returns
    -------
    DataFrame
        A row per ``store``, ``week`` and ``brand``: ``logmove`` (the log of units
        sold), ``price``, and whether it had an advertisement (``feat``) or a coupon
        (``deal``).
    """
    rng = np.random.default_rng(seed)
    shape = (stores, weeks, len(ELASTICITIES))
    appeal = rng.normal(0, 0.4, (stores, 1, 1)) + rng.normal(0, 0.3, (1, weeks, 1))
    feat, deal = rng.random(shape) < 0.2, rng.random(shape) < 0.4
    price_noise = rng.normal(0, 0.1, shape[1:]) + rng.normal(0, 0.1, shape)
    log_price = np.log([1.8, 2.3, 2.9]) + 0.15 * (appeal - feat) - 0.08 * deal
    price = np.exp(log_price + price_noise).round(2)
    own = np.log(price)
    rivals = own.sum(axis=2, keepdims=True) - own
    logmove = 10 + own * list(ELASTICITIES.values()) + CROSS_ELASTICITY * rivals
    logmove += appeal + 0.7 * feat + 0.1 * deal
    logmove += rng.normal(0, 0.1, shape[1:]) + rng.normal(0, 0.4, shape)
    index = pd.MultiIndex.from_product(
        [range(1, stores + 1), range(1, weeks + 1), list(ELASTICITIES)],
        names=["store", "week", "brand"],
    )
    columns = {"logmove": logmove, "price": price, "feat": 1 * feat, "deal": 1 * deal}
    return pd.DataFrame({k: v.ravel() for k, v in columns.items()}, index).reset_index()


def catalogue_data(products: int = 500, weeks: int = 52, seed: int = 0) -> pd.DataFrame:
    """Simulate weekly counts of units sold, for a catalogue with known elasticities.

    The elasticities average −2.8 (drinks), −2.0 (snacks), −1.4 (cleaning) and −0.8
    (pets), with a standard deviation of 0.4 in each. Promotions cut the price and raise
    demand, and the season raises both.

    Parameters
    ----------
    products, weeks : int
        The size of the panel.
    seed : int
        The random seed.

    Returns
    -------
    DataFrame
        A row per ``sku`` and ``week``: ``category``, ``price``, ``promo`` and
        ``units``; and the truth, in ``elasticity`` and in ``expected`` units.
    """
    rng = np.random.default_rng(seed)
    sku, week = np.divmod(np.arange(products * weeks), weeks)
    category = np.arange(products) % len(CATEGORIES)
    elasticity = rng.normal(np.array([*CATEGORIES.values()])[category], 0.4)[sku]
    usual, popularity = rng.lognormal([1, 3], [0.4, 0.6], (products, 2))[sku].T
    season, promo = rng.normal(size=weeks)[week], rng.random(len(sku)) < 0.15
    noise = rng.normal(0, rng.uniform(0.05, 0.15, products)[sku])
    price = (usual * np.exp(0.03 * season - 0.15 * promo + noise)).round(2)
    lift = np.exp(0.2 * season + 0.4 * promo)
    expected = popularity * lift * (price / usual) ** elasticity
    return pd.DataFrame(
        {
            "sku": sku + 1,
            "week": week + 1,
            "category": np.array([*CATEGORIES])[category[sku]],
            "price": price,
            "promo": 1 * promo,
            "units": rng.poisson(expected * rng.gamma(20, 1 / 20, len(sku))),
            "elasticity": elasticity,
            "expected": expected,
        }
    )
