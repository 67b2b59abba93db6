"""Demand curves and price scenarios whose true values are known."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from orthoreg import OrthoregWarning, plr
from orthoreg._typing import Floats
from orthoreg.simulation.pricing import catalogue_data
from orthoreg.simulation.study import covers

_STORES, _WEEKS = 50, 40
_ENDS = ["ci_lower", "ci_upper"]
_BY_INCOME = "treat(np.log(price)) * bs(income, df=4)"
# The outcome, the treatment and the clusters.
DESIGNS = {
    "along income": ("np.log(sales)", _BY_INCOME, None),
    "along income, clustered": ("np.log(sales)", _BY_INCOME, "week"),
    "along price": ("np.log(sales)", "treat(np.log(price), I(np.log(price)**2))", None),
    "counts": ("units", _BY_INCOME, None),
    "catalogue, logs": ("np.log(sales)", "treat(np.log(price)):C(sku)", None),
    "catalogue, counts": ("units", "treat(np.log(price)):C(sku)", None),
}


def trial(seed: int, design: str, learner: str) -> dict[str, float]:
    """Tell whether the band, and each scenario's interval, holds the truth."""
    rng, (outcome, treatment, cluster) = np.random.default_rng(seed), DESIGNS[design]
    if "catalogue" in design:
        data, rest = catalogue_data(400, 40, seed), "nuisance(promo) + absorb(week)"
        data = data.assign(item=data["sku"], bend=0.0, noise=rng.normal(size=len(data)))
    else:
        data, rest = _stores(design, rng), "nuisance(x1, x2) + absorb(store, week)"
    data["sales"] = data["expected"] * np.exp(0.3 * data["noise"] - 0.3**2 / 2)
    family = "poisson" if outcome == "units" else "gaussian"
    model = plr(
        f"{outcome} ~ {treatment} + {rest}", data, family=family, cluster=cluster
    )
    prices = {
        "10% rise": 1.1 * data["price"],
        "10% cut": 0.9 * data["price"],
        "cut in a fifth": np.where(data["item"] % 5, 1.0, 0.9) * data["price"],
        "steady price": data.groupby("item")["price"].transform("mean"),
    }
    found = {"band": np.nan}
    with warnings.catch_warnings(action="ignore", category=OrthoregWarning):
        results = model.fit(learner=learner, seed=seed, progress=False)
        if "catalogue" not in design:
            band = results.effect_curve("price" if "price" in design else "income")
            at = band.index.to_numpy()
            curve = -2 - 1.6 * np.log(at) if "price" in design else _elasticity(at)
            found["band"] = covers(band[_ENDS], curve).all()
        for name, price in prices.items():
            table = results.scenario(data, data.assign(price=price), price="price")
            found[name], revenue = covers(table[_ENDS], _true_change(data, price))
            found |= {"its revenue": revenue} if name == "10% rise" else {}
    return {name: float(value) for name, value in found.items()}


def _true_change(data: pd.DataFrame, price: pd.Series) -> Floats:
    old, new, before = np.log(data["price"]), np.log(price), data["expected"]
    shift = data["elasticity"] * (new - old) + data["bend"] * (new**2 - old**2)
    after = before * np.exp(shift)
    ratios = after.sum() / before.sum(), after @ price / (before @ data["price"])
    return np.array(ratios) - 1


def _elasticity(income: Any) -> Any:
    return -2 + (income - 50) / 30 - ((income - 50) / 40) ** 2


def _stores(design: str, rng: np.random.Generator) -> pd.DataFrame:
    """Draw one product's sales by store and week, with confounded prices."""
    store, week = np.divmod(np.arange(_STORES * _WEEKS), _WEEKS)
    x1, x2, own, noise = rng.normal(size=(4, len(store)))
    if "clustered" in design:  # a week's shocks are shared within five regions
        shared = rng.normal(size=(2, 5, _WEEKS))[:, store % 5, week]
        own, noise = 0.8 * np.array([own, noise]) + 0.6 * shared
    appeal = rng.normal(0, 0.4, _STORES)[store] + rng.normal(0, 0.3, _WEEKS)[week]
    appeal += 0.3 * x1 + 0.15 * x2
    income, log_price = rng.uniform(20, 80, len(store)), 0.2 * appeal + 0.15 * own
    elasticity, bend = (-2.0, -0.8) if "price" in design else (_elasticity(income), 0.0)
    expected = 10 * np.exp(appeal + elasticity * log_price + bend * log_price**2)
    units = rng.poisson(expected * rng.gamma(10, 0.1, len(store)))
    columns = {"store": store, "week": week, "item": store, "x1": x1, "x2": x2}
    columns |= {"income": income, "price": np.exp(log_price), "units": units}
    truth = {"elasticity": elasticity, "bend": bend, "expected": expected}
    return pd.DataFrame({**columns, **truth, "noise": noise})
