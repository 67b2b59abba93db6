"""Catalogues of products, each with an elasticity of its own."""

import numpy as np
import pandas as pd

from orthoreg import plr
from orthoreg._typing import Floats
from orthoreg.simulation.study import covers, quiet_fit

_PRODUCTS, _CATEGORIES, _SPREAD = 400, 8, 0.4
DESIGNS = (
    "linear controls",
    "curved controls",
    "controls that differ by product",
    "20 weeks",
    "rare discounts",
    "common prices",
    "category shocks, week clusters",
    "categories",
    "skewed elasticities",
    "counts",
)


def trial(seed: int, design: str) -> dict[str, float]:
    """Give one draw's shares of intervals that cover, and its RMS errors."""
    data, truth, means = draw(design, np.random.default_rng(seed))
    outcome = "units" if design == "counts" else "log_units"
    model = plr(
        f"{outcome} ~ treat(np.log(price)):C(sku) + nuisance(x1, x2) + absorb(week)",
        data,
        family="poisson" if design == "counts" else "gaussian",
        cluster="week" if "clusters" in design else None,
    )
    results = quiet_fit(model, seed=seed)
    table = results.shrink("category" if design == "categories" else None)
    known = table["shrunk"].notna().to_numpy()
    table, truth, means = table[known], truth[known], means[known]
    # The best linear rule for someone who knows the elasticities' mean and variance.
    kept = _SPREAD**2 / (_SPREAD**2 + table["std_err"] ** 2)
    oracle = means + kept * (table["coef"] - means)
    low, high = results.t_test(known / known.sum()).conf_int()[0]
    return {
        "covers": covers(results.conf_int()[known], truth).mean(),
        "shrunk covers": covers(table[["ci_lower", "ci_upper"]], truth).mean(),
        "mean covers": low <= truth.mean() <= high,
        "own_error": np.sqrt(np.mean((table["coef"] - truth) ** 2)),
        "shrunk_error": np.sqrt(np.mean((table["shrunk"] - truth) ** 2)),
        "oracle_error": np.sqrt(np.mean((oracle - truth) ** 2)),
        "warns": bool(results.warnings),
    }


def draw(
    design: str, rng: np.random.Generator, products: int = _PRODUCTS, weeks: int = 52
) -> tuple[pd.DataFrame, Floats, Floats]:
    """Give a frame, the true elasticities, and the means that they vary about."""
    weeks = 20 if design == "20 weeks" else weeks
    sku, week = np.divmod(np.arange(products * weeks), weeks)
    category = np.arange(products) % _CATEGORIES
    means = -2 + (design == "categories") * np.linspace(-1, 1, _CATEGORIES)[category]
    own = rng.normal(size=products)
    if design == "skewed elasticities":
        own = 1 - rng.exponential(size=products)
    truth = means + _SPREAD * own

    x1, x2, noise, error = rng.normal(size=(4, len(sku)))
    confounder = x1 + x2 / 2
    if design == "curved controls":
        confounder = np.sin(2 * x1) + (x2**2 - 1) / 2
    if design == "rare discounts":
        noise = -2.5 * (rng.random(len(sku)) < 0.15) + noise / 10
    if "shocks" in design:
        shocks = rng.normal(size=(2, _CATEGORIES, weeks))[:, category[sku], week]
        noise, error = 0.8 * np.array([noise, error]) + 0.6 * shocks
    season, size = rng.normal(size=weeks)[week], rng.normal(size=products)[sku]
    log_price = 1 + 0.3 * size + 0.08 * confounder
    log_price += (0.4 if design == "common prices" else 0.05) * season
    log_price += rng.uniform(0.08, 0.2, products)[sku] * noise
    lift = 0.3 + 0.2 * ("differ" in design) * rng.normal(size=products)[sku]
    index = 1.5 + size + truth[sku] * (log_price - 1) + lift * confounder + 0.3 * season
    columns = {
        "log_units": index + 0.3 * error * np.where(x1 > 0, 1.25, 0.75),
        "units": rng.poisson(np.exp(index) * rng.gamma(8, 1 / 8, len(sku))),
        "price": np.exp(log_price),
    }
    labels = {"sku": sku, "week": week, "category": category[sku]}
    return pd.DataFrame({**columns, "x1": x1, "x2": x2, **labels}), truth, means
