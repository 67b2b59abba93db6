"""Designs for `irm` in which the average, treated and local effects differ."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from orthoreg import irm
from orthoreg.simulation.study import covers, quiet_fit

_CONTROLS = "nuisance(x1, x2, x3, x4)"
_PER_CLUSTER = 20


@dataclass(frozen=True)
class _Population:
    estimand: str
    rows: int = 2000
    clusters: str = ""  # "shocks" are shared, or also the "assignment"
    selection: float = 1.0  # how strongly the controls decide the assignment
    odds: float = 0.0  # added to the assignment's log odds
    barred: float = 0.0  # the share of rows that are never treated
    compliance: float = 1.0  # the share of would-be compliers who do comply
    yes_no: bool = False
    by_group: bool = False
    curve: bool = False


_THREE = {name.upper(): _Population(name) for name in ("ate", "att", "late")}
DESIGNS = {
    **_THREE,
    **{f"{x}, clusters": replace(y, clusters="shocks") for x, y in _THREE.items()},
    **{
        f"{x}, assigned by cluster": replace(y, clusters="assignment")
        for x, y in _THREE.items()
    },
    "ATE, 300 rows": _Population("ate", rows=300),
    "ATE, an experiment": _Population("ate", selection=0.0),
    "ATE, yes/no outcome": _Population("ate", yes_no=True),
    "ATE by group, joint intervals": _Population("ate", by_group=True),
    "ATE along a spline, uniform band": _Population("ate", curve=True),
    "ATT, few treated": _Population("att", odds=-3.0),
    "LATE, weak instrument, robust set": _Population("late", compliance=0.05),
    "ATE, 15% are never treated": _Population("ate", barred=0.15),
}


def draw(seed: int, design: _Population) -> pd.DataFrame:
    """Draw rows with their `effect`. The treated gain more, and the compliers less."""
    rng, n = np.random.default_rng(seed), design.rows
    cluster = np.arange(n) // _PER_CLUSTER

    def normal(shared: float) -> Any:
        own, common = rng.normal(size=n), rng.normal(size=n)[cluster]
        return np.sqrt(1 - shared) * own + np.sqrt(shared) * common

    shocks, whole = 0.3 * bool(design.clusters), design.clusters == "assignment"
    x1, x2, x3, x4 = normal(1 if whole else shocks), normal(0), normal(0), normal(0)
    index = 0.8 * x1 + (0 if whole else 0.5 * (np.abs(x2) - 0.8))
    chance = expit(design.odds + design.selection * index)
    z = rng.random(n)[cluster if whole else slice(None)] < chance
    z &= x3 <= np.quantile(x3, 1 - design.barred)
    # With an instrument, an unseen taste decides both the treatment and the outcome.
    taste = normal(shocks) * (design.estimand == "late")
    always = (design.estimand == "late") & (taste + x1 > 0.7)
    complier = ~always & (taste > -1) & (rng.random(n) < design.compliance)
    untreated = x1 + np.sin(2 * x2) + x1 * x3 / 2 + taste + normal(shocks)
    treated = untreated + 1 + x1 + x3**2 / 2 + (taste + normal(shocks)) / 2
    if design.yes_no:
        untreated, treated = 1.0 * (untreated > 1), 1.0 * (treated > 1)
    d = always | (complier & z)
    columns = {"y": np.where(d, treated, untreated), "d": d, "z": z, "cluster": cluster}
    columns |= {"x1": x1, "x2": x2, "x3": x3, "x4": x4, "complier": complier}
    group = np.digitize(x1, [-0.5, 0.5]) * design.by_group
    return pd.DataFrame(columns).assign(group=group, effect=treated - untreated)


@functools.cache
def truth(design: _Population) -> Any:
    """Give the estimand in each group, from two million rows."""
    rows = draw(2**32, replace(design, rows=2_000_000))
    if design.estimand != "ate":
        rows = rows[rows["d" if design.estimand == "att" else "complier"]]
    return rows.groupby("group")["effect"].mean().to_numpy()


def trial(seed: int, design: str, learner: str) -> dict[str, Any]:
    """Fit one sample, with no option but the estimand and the clusters."""
    spec = DESIGNS[design]
    terms = "treat(d)" + ":C(group)" * spec.by_group + " * bs(x1, df=4)" * spec.curve
    terms += " + instrument(z)" * (spec.estimand == "late")
    model = irm(
        f"y ~ {terms} + {_CONTROLS}",
        draw(seed, spec),
        estimand=spec.estimand,
        cluster="cluster" if spec.clusters else None,
    )
    res = quiet_fit(model, learner=learner, seed=seed)
    true, table, weak = truth(spec), res.summary_frame(), spec.compliance < 1
    ends = res.robust_conf_int() if weak else res.simultaneous_conf_int()
    if spec.curve:
        table = res.effect_curve("x1")
        true, ends = 1.5 + table.index.to_numpy(), table[["ci_lower", "ci_upper"]]
    inside, middle = covers(ends, true), len(true) // 2
    return {
        "truth": true[middle],
        "error": table.iloc[middle, 0] - true[middle],
        "std_err": table["std_err"].iloc[middle],
        "covers": inside.any() if weak else inside.all(),
        "warns of overlap": any(text.startswith("Overlap") for text in res.warnings),
        "warns": bool(res.warnings),
    }
