"""Results for the arms' means, and for their ratios."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import special

from orthoreg._typing import Bools, Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.models.irm.levels import Means
from orthoreg.models.irm.report import estimand_of, population_in_words
from orthoreg.notes import Note, listing
from orthoreg.results import (
    EffectResults,
    Fit,
    OrthoResultsWrapper,
    make_results,
    plots,
)
from orthoreg.results.new_rows import encoder_of
from orthoreg.saved import record

_FEW = 5  # events, below which the interval of a count reaches zero
# By kind: the title, the axis, and the value that stands for no effect.
_KINDS = {
    "difference": ("Differences of Means", "Difference in", 0.0),
    "ratio": ("Ratios of Means", "Ratio of", 1.0),
    "lift": ("Lift over the Reference", "Lift in", 0.0),
    "odds": ("Odds Ratios", "Odds ratio of", 1.0),
}


@record("results", "arms")
class ArmResults(EffectResults):
    """The arms' means or differences, from ``means()`` or ``contrast()``."""

    def plot(self, *, alpha: float = 0.05, simultaneous: bool = False) -> Any:
        """Plot each estimate with its interval.

        Parameters
        ----------
        alpha : float
            One less the confidence level.
        simultaneous : bool
            Draw intervals that cover all the estimates at once.

        Returns
        -------
        matplotlib.figure.Figure
        """
        table, kind = self.summary_frame(alpha), self._fit.sections["kind"]
        if simultaneous:
            ends = self.simultaneous_conf_int(alpha).to_numpy()
            table[["ci_lower", "ci_upper"]] = ends
        table.index = self._fit.sections.get("labels", table.index)
        _, axis, null = _KINDS.get(kind, ("", "Mean of", None))
        level = f"{100 * (1 - alpha):g}%{' simultaneous' * simultaneous}"
        label = f"{axis} {self._fit.names.outcome}, with {level} intervals"
        return plots.estimates(table, label, null, percent=kind == "lift")


@record("results", "ratios")
class RatioResults(ArmResults):
    """Ratios of the arms' means, whose intervals and p-values are their logs'.

    ``bse``, ``cov_params`` and ``t_test`` are by the delta method.
    """

    @property
    def _logs(self) -> EffectResults:
        fit = self._fit
        return EffectResults(self.model, fit.with_effects(fit.sections["logs"]), None)

    def _from_logs(self, values: Any) -> Any:
        return np.exp(values) - (self._fit.sections["kind"] == "lift")

    @property
    def _null(self) -> float:
        return _KINDS[self._fit.sections["kind"]][2]

    def wald_test_terms(self, *args: Any, **options: Any) -> Any:
        """Test each ratio for no effect, as statsmodels does for terms."""
        return self._logs.wald_test_terms(*args, **options)

    @property
    def tvalues(self) -> Floats:
        """The statistics that test whether the arms are alike."""
        return self._logs.tvalues

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-values, against arms that are alike."""
        return self._logs.pvalues

    def _conf_int(self, alpha: float) -> Floats:
        return self._from_logs(self._logs.conf_int(alpha))

    def simultaneous_conf_int(
        self, alpha: float = 0.05, *, draws: int = 20_000, seed: int = 0
    ) -> pd.DataFrame:
        """Give intervals that cover all the ratios at once, as for any effects."""
        logs = self._logs.simultaneous_conf_int(alpha, draws=draws, seed=seed)
        return self._from_logs(logs)

    def p_adjust(
        self, method: str = "romano-wolf", *, draws: int = 20_000, seed: int = 0
    ) -> pd.Series:
        """Adjust the p-values for testing all the ratios, as for any effects."""
        return self._logs.p_adjust(method, draws=draws, seed=seed)


def means(fit: Fit) -> OrthoResultsWrapper:
    """Give the results of ``means()``."""
    found, labels = _means(fit), tuple(fit.sections["arms"]["labels"])
    trimmed = "trimmed" in dict(fit.left)["Estimand"]
    whom = population_in_words(estimand_of(fit), labels, trimmed)
    text = f"Each is the mean that {fit.names.outcome} would have in that arm, over "
    text += whom.replace("that arm's own rows", "its own rows, or those named after |")
    if found["differences"] is None:
        text += ". The coefficients are its least-squares fit on the modifiers"
    derived = _derived(fit, found["effects"], "Means by Arm", "mean", Note(f"{text}."))
    return make_results(derived, kind=ArmResults)


def contrast(fit: Fit, kind: str) -> OrthoResultsWrapper:
    """Give the results of ``contrast()``."""
    if (kind := str(kind).lower()) not in _KINDS:
        raise OrthoregError(f"kind must be one of {listing([*map(repr, _KINDS)])}.")
    found, title = _means(fit), _KINDS[kind][0]
    if (differences := found["differences"]) is None:
        raise OrthoregError(
            "A contrast compares two means, so the modifiers must sort the rows into "
            "groups, as in treat(d):C(g). Cut a number into bands first."
        )
    against = f"Each arm is set against {fit.sections['arms']['labels'][0]}"
    labels = [found["effects"].names[j] for j in found["pairs"][0]]  # for the plot
    if kind == "difference":
        derived = _derived(fit, differences, title, kind, Note(f"{against}."))
        return make_results(derived.extended(labels=labels), kind=ArmResults)
    logs, notes = _log_ratios(fit, found, differences, kind)
    ratios = np.exp(logs.params)
    shown = replace(
        logs, params=ratios - (kind == "lift"), cov=logs.cov * np.outer(ratios, ratios)
    )
    text = against + "; a lift of 0.05 is 5%" * (kind == "lift")
    text += ". Intervals and tests are from the log scale, and test for no effect."
    derived = _derived(fit, shown, title, kind, Note(text), *notes)
    return make_results(derived.extended(logs=logs, labels=labels), kind=RatioResults)


def _means(fit: Fit) -> Means:
    older = "This file is too old to hold the arms' means. Fit again."
    if isinstance(found := fit.sections.get("means", older), str):
        raise OrthoregError(found)
    return cast(Means, found)


def _derived(fit: Fit, effects: Effects, title: str, kind: str, *notes: Note) -> Fit:
    """Report other estimates, with the fit's facts, errors and warnings."""
    errors = Note(f"{fit.cov_kwds['description']}.")
    return replace(
        fit.with_effects(effects),
        title=title,
        left=(*fit.left, ("Reported", "odds ratio" if kind == "odds" else kind)),
        sections={"kind": kind},
        predictors={},
        notes=(*notes, errors, *(note for note in fit.notes if note.warning)),
    )


def _log_ratios(
    fit: Fit, found: Means, differences: Effects, kind: str
) -> tuple[Effects, list[Note]]:
    """Give the logs of the ratios. Those that have none are NaN, unless all are."""
    arms, pairs, (low, high) = found["effects"], found["pairs"], found["ends"]
    encoder, name, mean = encoder_of(fit), fit.names.outcome, arms.params
    if encoder.expressions[encoder.roles.outcome].logarithm:
        raise OrthoregError(
            "The outcome has a log, and a ratio of means of logs depends on the units. "
            f"The effect on {name} is already in proportion. To compare the means "
            "themselves, fit the outcome without the log."
        )
    if kind == "odds" and (low < 0 or (high > 1 and not encoder.roles.ratio)):
        raise OrthoregError(
            f"Odds are for a yes/no outcome or a share, and {name} goes from {low:g} "
            f'to {high:g}. Use contrast("ratio").'
        )
    reach = (arms if fit.use_t else arms.with_z).critical(0.05) * arms.std_err
    # An outcome of one sign keeps a mean from zero, unless it has next to no events.
    events, others = found["events"][:, pairs]
    doubtful: Any = (np.abs(mean) <= reach)[pairs]
    if not low < 0 < high:
        doubtful &= [events[0] == 0, events[1] < _FEW]
    doubtful |= events == 0
    doubtful[0] |= np.sign(mean[pairs]).prod(axis=0) < 0
    if kind == "odds":
        doubtful |= ((mean <= 0) | (mean >= 1 - 1e-9))[pairs] | (others == 0)
    notes = _without_ratio(arms, pairs, doubtful, kind)
    with np.errstate(divide="ignore", invalid="ignore"):
        link = special.logit(mean) if kind == "odds" else np.log(np.abs(mean))
        slopes = np.diag(1 / (mean * (1 - mean) if kind == "odds" else mean))
        lost = doubtful.any(axis=0)
        jacobian = np.where(lost[:, None], 0.0, slopes[pairs[0]] - slopes[pairs[1]])
        values = np.where(lost, np.nan, link[pairs[0]] - link[pairs[1]])
    cov = np.where(lost | lost[:, None], np.nan, arms.cov_of(jacobian))
    return replace(differences, params=values, cov=cov), notes


def _without_ratio(arms: Effects, pairs: Any, doubtful: Bools, kind: str) -> list[Note]:
    if not doubtful.any():
        return []
    at = list(dict.fromkeys(pairs[::-1][doubtful[::-1]].tolist()))
    shown = [f"{arms.names[j]} ({arms.params[j]:.3g})" for j in at]
    what = "0, or 1 or more," if kind == "odds" else "zero or of the other sign"
    text = (
        f"The mean may be {what} for {listing(shown, 3)}, so the "
        f"{'odds ratio' if kind == 'odds' else kind} has no bounded interval on the "
        "log scale. Report the difference, which the fit itself gives."
    )
    if doubtful.any(axis=0).all():
        raise OrthoregError(text)
    return [Note(text, warning=True)]
