"""The results of `did`: aggregates, the test of pre-trends and the event study."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import ContrastResults

from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.inference.factored import MAX_MATRIX
from orthoreg.inference.leverage import describe_df
from orthoreg.models.did.aggregates import Aggregates, hotelling
from orthoreg.notes import Note
from orthoreg.results import Fit, NamesOnly, OrthoResultsWrapper, make_results, plots
from orthoreg.results.base import NoRowsError
from orthoreg.results.cross_fitted import FirstStageResults
from orthoreg.saved import record

_MEANINGS = {
    "event": "event[k] is the mean effect k periods after adoption. Changes are from "
    "the period before adoption, so event[-1] is 0 and is not listed.",
    "cohort": "cohort[g] is the mean effect from g on, for those who adopt in g.",
    "period": "period[t] is the mean effect in t on those who have adopted by then.",
    "cell": "cell[g, t] is the effect in t on those who adopt in g. Changes are from "
    "the period before adoption, which is not listed.",
}
_BORROWING = (
    "Where an effect rests on few treated clusters, their noise is estimated partly "
    "from the untreated ones."
)


@dataclass(frozen=True)
class OnDemand:
    """A fit's aggregates, as medians over its repeats. It holds the rows."""

    repeats: Sequence[Aggregates]
    found: dict[str, Effects | None]  # so far, beginning with the "pretrends"

    def get(self, by: str) -> Effects | None:
        """Give one kind of aggregate."""
        if by not in self.found:
            self.found[by] = Effects.median([one.by(by) for one in self.repeats])
        return self.found[by]

    def to_keep(self) -> dict[str, Effects | None]:
        """Give them all, but for cells whose covariance would swamp a file."""
        first = self.repeats[0]
        fits = first.holds_cells and len(first.ways[0].att) <= MAX_MATRIX
        kinds = [by for by in (*_MEANINGS, "pretrends") if by != "cell" or fits]
        return {by: self.get(by) for by in kinds}


def described(fit: Fit, effects: Effects, meaning: str) -> Fit:
    """Report some `effects`, and say what they and their errors are."""
    errors = f"Standard errors are clustered by {fit.cov_kwds['groups']}"
    if fit.cov_type == "CR3":
        errors += " (CR3 jackknife)"
    if fit.use_t:
        errors += f", {describe_df(effects.df)}"
    return replace(
        fit.with_effects(effects),
        cov_kwds=fit.cov_kwds | {"description": errors},
        notes=(Note(meaning), Note(f"{errors}."), *fit.notes),
    )


@record("results", "did")
class DidResults(FirstStageResults):
    """Results of `did`, and of their `aggregate`.

    Each effect has its own degrees of freedom, `df`.
    """

    _lacking = (
        "did compares changes cell by cell, and has no one regression of the outcome. "
        "See aggregate(), test_pretrends() and plot_event_study()."
    )

    def aggregate(self, by: str) -> OrthoResultsWrapper:
        """Give the effects by time since adoption, by cohort, by period or by cell.

        Parameters
        ----------
        by : {"event", "cohort", "period", "cell"}
            A cell is one cohort in one period. Events and cells include the periods
            before adoption, but for the last of them, from which changes are taken.

        Returns
        -------
        DidResults
            With the effects in rising order, named as in ``event[0]``.
        """
        if not isinstance(by, str) or by not in _MEANINGS:
            raise OrthoregError(
                f'by must be "event", "cohort", "period" or "cell", not {by!r}.'
            )
        fit = self._fit
        if (effects := fit.sections["aggregates"].get(by)) is None:
            raise OrthoregError(
                "There were too many cells to keep without the rows. Fit again, and "
                'save the results of aggregate("cell") themselves.'
            )
        stage = replace(fit.sections["first_stage"], title="")
        kept = {"aggregates": fit.sections["aggregates"], "first_stage": stage}
        notes = Note(_BORROWING), *(note for note in fit.notes if note.warning)
        fit = replace(fit, sections=kept, notes=notes)
        return make_results(described(fit, effects, _MEANINGS[by]), kind=DidResults)

    def test_pretrends(self) -> ContrastResults:
        """Test that the event study's effects before adoption are all zero.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
            An F test, with ``statistic``, ``pvalue``, ``df_num`` and ``df_denom``. With
            few clusters, neighbouring periods are averaged, and ``df_num`` is smaller.
        """
        if (leads := self._fit.sections["aggregates"].get("pretrends")) is None:
            raise OrthoregError(
                "There is no pre-trend to test: no cohort has two periods before "
                "adoption, or the outcome has no noise in them."
            )
        statistic, df_num, df_denom = hotelling(leads)
        return ContrastResults(F=statistic, df_num=df_num, df_denom=df_denom)

    def plot_event_study(self, alpha: float = 0.05) -> Any:
        """Plot the effects against the time since adoption, with a uniform band.

        Parameters
        ----------
        alpha : float
            The chance that the band misses anywhere, and that each bar misses.

        Returns
        -------
        matplotlib.figure.Figure
        """
        events = self.aggregate("event")
        time = [int(name[len("event[") : -1]) for name in events.params.index]
        columns = (
            events.params,
            events.conf_int(alpha),
            events.simultaneous_conf_int(alpha),
        )
        table = pd.DataFrame(np.column_stack(columns), time)
        table.loc[-1] = 0.0
        table = table.sort_index()
        coef, low, high, lower, upper = (table[j] for j in range(5))
        figure, axes = plots.subplots(figsize=(7.5, 4.5))
        level, rest = f"{100 * (1 - alpha):g}%", table.index != -1
        axes.axhline(0, color="k", linewidth=0.8)
        axes.axvline(-0.5, color="0.5", linewidth=0.8, linestyle=":")
        band = f"{level} uniform band"
        axes.fill_between(table.index, lower, upper, alpha=0.2, linewidth=0, label=band)
        bars = np.array([coef - low, high - coef])[:, rest]
        label = f"Effect, with its own {level} interval"
        axes.errorbar(table.index[rest], coef[rest], bars, fmt="o", label=label)
        axes.plot(-1, 0, "o", color="C0", mfc="white", label="Reference period")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_xlabel("Periods since adoption")
        axes.set_ylabel(f"Effect on {plots.plain(self._fit.names.outcome)}")
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        return figure

    def _need_detail(self, what: str) -> Any:
        if isinstance(self.model, NamesOnly):
            raise NoRowsError(
                f"An aggregate has no {what}. Ask the fit that it is from."
            )
        return super()._need_detail(what)

    def _without_rows(self) -> Self:
        return type(self)(self.model._without_rows(), self._lasting_fit(), None, True)

    def _to_state(self) -> dict[str, Any]:
        state = super()._to_state()
        return state if self._removed else state | {"fit": self._lasting_fit()}

    def _lasting_fit(self) -> Fit:
        """Give the record with its aggregates computed, so that it holds no rows."""
        found = self._fit.sections["aggregates"]
        if isinstance(found, OnDemand):
            return self._fit.extended(aggregates=found.to_keep())
        return self._fit
