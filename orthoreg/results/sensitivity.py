"""The results of `sensitivity`: bounds, robustness values and benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg.errors import OrthoregError
from orthoreg.inference.omitted import (
    Exposure,
    confounding_strength,
    estimate_exposure,
    gains,
    robustness_value,
)
from orthoreg.results import plots
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.tables import Facts, Summary, Table, number


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity:
    """Bounds on the first-order estimate under an omitted confounder.

    Attributes
    ----------
    bounds : DataFrame
        By effect: ``coef``, the ``lower`` and ``upper`` bounds, and their one-sided
        confidence bounds ``ci_lower`` and ``ci_upper``.
    robustness_value : Series
        By effect, the share of both residual variances that a confounder must
        explain to move the estimate to the null.
    robustness_value_ci : Series
        The same, to move the confidence bound there.
    benchmarks : DataFrame
        By control and effect: ``cf_y`` and ``cf_d`` of a confounder as strong as the
        control, the ``change`` in the estimate without the control, and the ``lower``
        and ``upper`` bounds under such a confounder.
    notes : list of str
        The sentences under the summary.
    """

    bounds: pd.DataFrame
    robustness_value: pd.Series
    robustness_value_ci: pd.Series
    benchmarks: pd.DataFrame
    notes: list[str]
    _scenario: tuple[float, float, float] = field(kw_only=True)
    _null: float = field(kw_only=True)
    _alpha: float = field(kw_only=True)
    _exposure: Exposure = field(kw_only=True)

    def summary(self) -> Summary:
        """Summarise the analysis.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        cf_y, cf_d, rho = self._scenario
        left = [
            ("Outcome share, cf_y", f"{cf_y:.1%}"),
            ("Treatment share, cf_d", f"{cf_d:.1%}"),
        ]
        right = [
            ("Correlation, rho", f"{rho:g}"),
            ("Null effect", f"{self._null:.12g}"),
        ]
        ends = [f"[{self._alpha:g}", f"{1 - self._alpha:g}]"]
        values = zip(self.robustness_value, self.robustness_value_ci, strict=True)
        rows = [
            [name, *map(number, numbers), *(f"{value:.1%}" for value in shares)]
            for (name, *numbers), shares in zip(
                self.bounds.itertuples(), values, strict=True
            )
        ]
        tables = [
            Facts.of(left, right, "Sensitivity to Omitted Confounding"),
            Table([["", "coef", "lower", "upper", *ends, "RV", "RV (CI)"], *rows]),
        ]
        if len(self.benchmarks):
            shown = slice(None) if len(self.bounds) > 1 else slice(1)
            rows = [
                [": ".join(key[shown]), f"{y:.1%}", f"{d:.1%}", *map(number, numbers)]
                for key, y, d, *numbers in self.benchmarks.itertuples()
            ]
            tables.append(Table([["As strong as", *self.benchmarks.columns], *rows]))
        return Summary(tables, self.notes)

    def plot(self, treatment: str | None = None) -> Any:
        """Plot contours of the bound nearest the null, against cf_d and cf_y.

        Parameters
        ----------
        treatment : str, optional
            The effect to show; by default the first.

        Returns
        -------
        matplotlib.figure.Figure
        """
        names = list(self.bounds.index)
        j = plots.position(names, treatment)
        estimate, scale = self._exposure.params[j], self._exposure.scale[j]
        side = 1.0 if self._null > estimate else -1.0
        strength = np.vectorize(confounding_strength)
        cf_y, cf_d, rho = self._scenario
        value = self.robustness_value.iloc[j]
        points = {"scenario": (cf_d, cf_y), "robustness value": (value, value)}
        for (control, name), row in self.benchmarks.iterrows():
            if name == names[j]:
                points[f"as strong as {control}"] = (row["cf_d"], row["cf_y"])
        return plots.contours(
            lambda d, y: estimate + side * scale * strength(y, d, rho),
            self._null,
            points,
            f"{'Upper' if side > 0 else 'Lower'} bound on the effect of {names[j]}",
        )

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        return self.summary().as_text()


def analyse(
    fit: Fit,
    detail: Detail,
    scenario: tuple[float, float, float],
    null: float,
    alpha: float,
    benchmarks: list[list[str]],
    refit_without: Callable[[list[str], int], Exposure],
) -> Sensitivity:
    """Compute the bounds, the robustness values and the benchmarks."""
    _check(fit, scenario, null)
    # Effects by level, which have no column each, give their own.
    expose = getattr(detail.conditions, "exposure", estimate_exposure)
    repeat = expose(detail.sample)
    exposure = replace(
        repeat, params=detail.first_params, variance=detail.first_cov.diagonal()
    )
    critical = stats.t.isf(alpha, fit.effects.df)
    names, rho = list(fit.names.treatments), scenario[2]
    strength = confounding_strength(*scenario)
    bounds = {
        "coef": exposure.params,
        "lower": exposure.bound(-strength),
        "upper": exposure.bound(strength),
        "ci_lower": exposure.bound(-strength, -critical),
        "ci_upper": exposure.bound(strength, critical),
    }
    keys, rows = [], []
    for controls in benchmarks:
        short = refit_without(controls, detail.repeat)
        for j, shares in enumerate(zip(*gains(repeat, short), strict=True)):
            reach = confounding_strength(shares[0], shares[1], rho)
            ends = exposure.bound(-reach)[j], exposure.bound(reach)[j]
            keys.append((" + ".join(controls), names[j]))
            rows.append([*shares, short.params[j] - repeat.params[j], *ends])
    index = pd.MultiIndex.from_tuples(keys, names=["control", "parameter"])
    value, value_ci = (
        pd.Series(robustness_value(exposure, rho, null, c), names)
        for c in (0 * critical, critical)
    )
    return Sensitivity(
        pd.DataFrame(bounds, names),
        value,
        value_ci,
        pd.DataFrame(rows, index, ["cf_y", "cf_d", "change", "lower", "upper"]),
        _notes(fit, null, bool(rows), "overlap" in fit.sections),
        _scenario=scenario,
        _null=null,
        _alpha=alpha,
        _exposure=exposure,
    )


def _check(fit: Fit, scenario: tuple[float, float, float], null: float) -> None:
    if fit.names.instruments:
        raise OrthoregError(
            "sensitivity() is not supported with instruments: its bounds are for a "
            "treatment that only the omitted variable confounds."
        )
    for name, value in zip(("cf_y", "cf_d"), scenario, strict=False):
        if not isinstance(value, Real) or not 0 <= value < 1:
            raise OrthoregError(
                f"{name} must be a share from 0 to below 1, not {value!r}."
            )
    if not isinstance(scenario[2], Real) or not -1 <= scenario[2] <= 1:
        raise OrthoregError(f"rho must lie from -1 to 1, not {scenario[2]!r}.")
    if not isinstance(null, Real) or not np.isfinite(null):
        raise OrthoregError(f"null must be a finite number, not {null!r}.")


def _notes(fit: Fit, null: float, benchmarked: bool, weighted: bool) -> list[str]:
    notes = [
        "RV, the robustness value, is the share of the residual variance of both the "
        "outcome and the treatment that an omitted confounder must explain to move the "
        f"estimate to {null:.12g}. RV (CI) moves the confidence bound there."
    ]
    if weighted:
        notes.append(
            "Here the treatment's share, cf_d, is that of the variance of the inverse "
            "propensity weights which would be lost by leaving the confounder out."
        )
    if fit.moment != "first":
        notes.append(
            "These bounds are for the first-order estimate, not for the fit's "
            f"{fit.moment} estimate, and share any first-stage bias that it has."
        )
    if benchmarked:
        notes.append(
            "A benchmark gives the bounds under a confounder as strong as that "
            "control, and the change in the estimate when the control is left out."
        )
    return notes
