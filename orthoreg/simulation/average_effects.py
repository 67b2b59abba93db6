"""Measure irm's coverage where its estimands differ, and its warning of overlap."""

import argparse
import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from orthoreg.errors import OrthoregWarning
from orthoreg.models.irm import irm
from orthoreg.simulation import study

_CONTROLS = "nuisance(x1, x2, x3, x4)"
_PER_CLUSTER = 20


@dataclass(frozen=True)
class _Design:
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


_THREE = {name.upper(): _Design(name) for name in ("ate", "att", "late")}
DESIGNS = {
    **_THREE,
    **{f"{x}, clusters": replace(y, clusters="shocks") for x, y in _THREE.items()},
    **{
        f"{x}, assigned by cluster": replace(y, clusters="assignment")
        for x, y in _THREE.items()
    },
    "ATE, 300 rows": _Design("ate", rows=300),
    "ATE, an experiment": _Design("ate", selection=0.0),
    "ATE, yes/no outcome": _Design("ate", yes_no=True),
    "ATE by group, joint intervals": _Design("ate", by_group=True),
    "ATE along a spline, uniform band": _Design("ate", curve=True),
    "ATT, few treated": _Design("att", odds=-3.0),
    "LATE, weak instrument, robust set": _Design("late", compliance=0.05),
    "ATE, 15% are never treated": _Design("ate", barred=0.15),
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this study's options."""
    study.add_options(parser, runs=1000)
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))


def run(options: argparse.Namespace) -> None:
    """Print the table."""
    cells = [{"design": name, "learner": options.learner} for name in options.designs]
    runs = study.simulate(trial, cells, options)
    by_design = runs.groupby("design", sort=False)
    columns = {
        "Truth": by_design["truth"].mean(),
        "Median bias": by_design["error"].median(),
        "Std. dev.": by_design["error"].std(),
        "Median std. err.": by_design["std_err"].median(),
        "Covers": by_design["covers"].mean(),
        "Warns of overlap": by_design["overlap"].mean(),
        "Warns at all": by_design["warns"].mean(),
    }
    table = pd.DataFrame(columns).map("{:.3f}".format)
    print(study.markdown(table.rename_axis("Design").reset_index()))


def draw(seed: int, design: _Design) -> pd.DataFrame:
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
def truth(design: _Design) -> Any:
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OrthoregWarning)
        res = model.fit(learner=learner, seed=seed, progress=False)
    true, table, weak = truth(spec), res.summary_frame(), spec.compliance < 1
    ends = res.robust_conf_int() if weak else res.simultaneous_conf_int()
    if spec.curve:
        table = res.effect_curve("x1")
        true, ends = 1.5 + table.index.to_numpy(), table[["ci_lower", "ci_upper"]]
    lower, upper = ends.to_numpy().T
    inside = (lower <= true) & (true <= upper)
    middle = len(true) // 2
    return {
        "truth": true[middle],
        "error": table.iloc[middle, 0] - true[middle],
        "std_err": table["std_err"].iloc[middle],
        "covers": inside.any() if weak else inside.all(),
        "overlap": any(text.startswith("Overlap") for text in res.warnings),
        "warns": bool(res.warnings),
    }
