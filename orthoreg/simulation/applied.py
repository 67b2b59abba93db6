"""Panels, time series, weights, instruments and modifiers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

from orthoreg import plr
from orthoreg._typing import Floats
from orthoreg.simulation.designs import EFFECT, NOISES
from orthoreg.simulation.study import Setting, covers, cross, quiet_fit

_SIDE = 50  # units, and periods
_ROWS = _SIDE**2
_UNIT, _PERIOD = np.divmod(np.arange(_ROWS), _SIDE)
_CONTROLS = "nuisance(x1, x2, x3, x4, x5)"
_BY_GROUP = np.array([-1.0, 0.0, 1.0])  # what each group adds to the effect
# A robust set covers if any of its pieces does, and joint intervals if all do.
_POOLED: dict[str, Any] = {
    "conf_int": np.mean,
    "robust_conf_int": np.any,
    "simultaneous_conf_int": np.all,
}


@dataclass(frozen=True)
class _Layout:
    terms: str = "treat(d)"
    model: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    dependence: str = "none"  # between rows; or "unit", "two-way", "serial"
    instruments: float = 0.0  # their coefficient in the treatment
    interval: str = "conf_int"

    @property
    def admits_higher_order(self) -> bool:
        return not self.instruments and ":" not in self.terms


_UNITS, _BOTH = {"cluster": "unit"}, {"cluster": ["unit", "period"]}
_ABSORBED = "treat(d) + absorb(unit, period)"
_VARYING = "treat(d):C(group) + absorb(unit)"
_ONE, _THREE = "treat(d) + instrument(z1)", "treat(d) + instrument(z1, z2, z3)"
DESIGNS = {
    "one-way clusters": _Layout(model=_UNITS, dependence="unit"),
    "two-way clusters": _Layout(model=_BOTH, dependence="two-way"),
    "fixed effects, clusters": _Layout(_ABSORBED, _UNITS, dependence="serial"),
    "fixed effects, two-way, weights": _Layout(
        _ABSORBED, {**_BOTH, "weights": "w"}, dependence="serial"
    ),
    "autocorrelated series": _Layout(fit={"cov_type": "HAC"}, dependence="serial"),
    "weights": _Layout(model={"weights": "w"}),
    "one instrument": _Layout(_ONE, instruments=0.5),
    "three instruments, clusters, weights": _Layout(
        _THREE, {**_UNITS, "weights": "w"}, dependence="unit", instruments=0.5
    ),
    "weak instruments, robust set": _Layout(
        _THREE, instruments=0.02, interval="robust_conf_int"
    ),
    "varying effects, clusters": _Layout(_VARYING, _UNITS, dependence="serial"),
    "the same, all effects at once": _Layout(
        _VARYING, _UNITS, dependence="serial", interval="simultaneous_conf_int"
    ),
}


def settings() -> list[Setting]:
    """List every design, and again with a misfit those that admit a higher order."""
    repairable = [name for name in DESIGNS if DESIGNS[name].admits_higher_order]
    right = cross(misfit=[False], design=DESIGNS)
    return right + cross(misfit=[True], design=repairable)


def trial(seed: int, design: str, misfit: bool) -> dict[str, float]:
    """Tell which intervals cover in one draw."""
    chosen = DESIGNS[design]
    data, truth = _draw(chosen, misfit, np.random.default_rng(seed))
    model = plr(f"y ~ {chosen.terms} + {_CONTROLS}", data, **chosen.model)

    def fit(moment: str) -> Any:
        return quiet_fit(model, learner="lasso", moment=moment, seed=seed, **chosen.fit)

    def coverage(results: Any) -> float:
        inside = covers(getattr(results, chosen.interval)(), truth)
        return float(_POOLED[chosen.interval](inside))

    auto = fit("auto")
    found = {"auto covers": coverage(auto)}
    for moment in ("first", "stein") if chosen.admits_higher_order else ():
        same = auto.moment == moment
        found[f"{moment} covers"] = coverage(auto if same else fit(moment))
    return found | {"uses stein": auto.moment == "stein", "warns": bool(auto.warnings)}


def _draw(
    design: _Layout, misfit: bool, rng: np.random.Generator
) -> tuple[pd.DataFrame, Floats]:
    """Give a frame and its true effects. A misfit is a sine that the lasso misses."""

    def variable(law: str = "gaussian") -> Floats:
        own = NOISES[law](rng, _ROWS)
        if design.dependence == "serial":
            return signal.lfilter([np.sqrt(0.75)], [1, -0.5], own)
        ways = {"unit": [_UNIT], "two-way": [_UNIT, _PERIOD]}.get(design.dependence, [])
        shared = sum(NOISES[law](rng, _SIDE)[way] for way in ways)
        return np.sqrt(1 - 0.15 * len(ways)) * own + np.sqrt(0.15) * shared

    columns = {name: variable() for name in ("x1", "x2", "x3", "x4", "x5")}
    h = sum(columns.values()) / 2 + misfit * 0.5 * np.sin(3 * columns["x1"])
    if "absorb" in design.terms:
        h = h + rng.normal(size=_SIDE)[_UNIT]
    if "period" in design.terms:
        h = h + rng.normal(size=_SIDE)[_PERIOD]
    weights = rng.integers(1, 10, _ROWS)
    error = variable() * (np.sqrt(3 / weights) if "weights" in design.model else 1)
    d = 0.8 * h + variable("exponential")
    if design.instruments:
        columns |= {z: variable() + h / 2 for z in ("z1", "z2", "z3")}
        d += design.instruments * (columns["z1"] + columns["z2"] + columns["z3"])
        d += 0.7 * error
    group = rng.integers(len(_BY_GROUP), size=_ROWS)
    truth = np.array([EFFECT])
    if ":" in design.terms:
        truth = EFFECT + _BY_GROUP
    y = truth[group % len(truth)] * d + 2 * h + error
    labels = {"unit": _UNIT, "period": _PERIOD, "group": group, "w": weights}
    return pd.DataFrame({"y": y, "d": d, **columns, **labels}), truth
