"""The results of `did`: aggregates, the test of pre-trends and the event study."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import ContrastResults

from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.inference.factored import MAX_MATRIX
from orthoreg.inference.leverage import describe_df
from orthoreg.inference.simultaneous import check_alpha
from orthoreg.models.did.aggregates import Aggregates, hotelling
from orthoreg.models.did.drift import Bounds
from orthoreg.models.did.windows import Window, event_times, read_window, within
from orthoreg.notes import Note
from orthoreg.results import Fit, NamesOnly, OrthoResultsWrapper, make_results, plots
from orthoreg.results.base import NoRowsError
from orthoreg.results.cross_fitted import FirstStageResults
from orthoreg.saved import record

_MEANINGS = {
    "event": "event[k] is the mean effect k periods after adoption. Changes are from "
    "the base period, so event[{base}] is 0 and is not listed.",
    "cohort": "cohort[g] is the mean effect from g on, for those who adopt in g.",
    "period": "period[t] is the mean effect in t on those who have adopted by then.",
    "cell": "cell[g, t] is the effect in t on those who adopt in g. Changes are from "
    "the base period, which is not listed.",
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

    def balanced(self, window: Window) -> Effects:
        """Give the event study of the cohorts that are seen throughout a window."""
        if (key := f"balanced {window}") not in self.found:
            each = [one.by("event", window) for one in self.repeats]
            self.found[key] = Effects.median(each)
        return cast(Effects, self.found[key])

    def to_keep(self) -> dict[str, Effects | None]:
        """Give them all, but for cells whose covariance would swamp a file."""
        first = self.repeats[0]
        fits = first.holds_cells and len(first.ways[0].att) <= MAX_MATRIX
        kinds = [by for by in (*_MEANINGS, "pretrends") if by != "cell" or fits]
        return self.found | {by: self.get(by) for by in kinds}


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

    def aggregate(
        self, by: str, *, window: Any = None, balanced: bool = False
    ) -> OrthoResultsWrapper:
        """Give the effects by time since adoption, by cohort, by period or by cell.

        Parameters
        ----------
        by : {"event", "cohort", "period", "cell"}
            A cell is one cohort in one period. Events and cells include the periods
            before adoption, but for the base period, from which changes are taken.
        window : (int, int), optional
            The first and the last event time to give.
        balanced : bool
            Keep only the cohorts that are seen throughout the window, so that the
            effects do not change merely as cohorts come and go.

        Returns
        -------
        DidResults
            With the effects in rising order, named as in ``event[0]``.
        """
        if not isinstance(by, str) or by not in _MEANINGS:
            raise OrthoregError(
                f'by must be "event", "cohort", "period" or "cell", not {by!r}.'
            )
        fit, window = self._fit, read_window(by, window, balanced)
        if window and "window" in fit.sections:
            raise OrthoregError("These results have a window. Ask the fit for another.")
        if (effects := fit.sections["aggregates"].get(by)) is None:
            raise OrthoregError(
                "There were too many cells to keep without the rows. Fit again, and "
                'save the results of aggregate("cell") themselves.'
            )
        effects = effects if window is None else within(effects, window)
        meaning = _MEANINGS[by].format(base=self._base)
        if window and balanced:
            effects = self._balanced(window)
            meaning += (
                " All are for the same cohorts: those seen throughout the window."
            )
        if "Family" in dict(fit.left):
            meaning += " Each is the log of a ratio of totals, and NaN if one is zero."
        stage = replace(fit.sections["first_stage"], title="")
        kept = {"aggregates": fit.sections["aggregates"], "first_stage": stage}
        kept |= {"base": self._base} | ({"window": window} if window else {})
        notes = Note(_BORROWING), *(note for note in fit.notes if note.warning)
        fit = replace(fit, sections=kept, notes=notes)
        return make_results(described(fit, effects, meaning), kind=DidResults)

    @property
    def _base(self) -> int:
        """The event time of the base period, or of the latest if cohorts differ."""
        return int(self._fit.sections.get("base", -1))

    def _balanced(self, window: Window) -> Effects:
        if isinstance(found := self._fit.sections["aggregates"], OnDemand):
            return found.balanced(window)
        if (effects := found.get(f"balanced {window}")) is None:
            raise OrthoregError(
                "A new balanced window needs the rows, which saved results do not "
                "keep. Fit again, and ask for it before you save."
            )
        return cast(Effects, effects)

    def sensitivity(
        self, m: Any = (0, 0.5, 1, 2), *, leads: int | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Give intervals for the overall effect that allow trends to drift apart.

        Parameters
        ----------
        m : float or list
            The most that the arms' trends drift apart in each period after the base, as
            a multiple of their largest drift in a period before it. At 0, the interval
            is the usual one.
        leads : int, optional
            Take that largest drift from only so many periods before the base; by
            default, and at most, 100.
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            ``ci_lower`` and ``ci_upper``, by m. ``attrs["breakdown"]`` is `breakdown`.
        """
        return self._bounds(alpha, leads).table(m)

    def breakdown(
        self, null: float = 0.0, *, leads: int | None = None, alpha: float = 0.05
    ) -> float:
        """Give the least m at which the interval of `sensitivity` holds `null`."""
        return self._bounds(alpha, leads).breakdown(null)

    def plot_sensitivity(
        self,
        m: Any = None,
        *,
        null: float = 0.0,
        leads: int | None = None,
        alpha: float = 0.05,
    ) -> Any:
        """Plot the intervals of `sensitivity`; by default, up to twice the `breakdown`.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return self._bounds(alpha, leads).plot(m, null, self._axis)

    def _bounds(self, alpha: float, leads: int | None) -> Bounds:
        if "cohorts" not in (sections := self._fit.sections):
            raise OrthoregError(
                "sensitivity is for the overall effect. Ask the fit that this "
                "aggregate is from."
            )
        if "drift" not in sections:
            raise OrthoregError(
                "There is no earlier drift to compare with: no cohort has two periods "
                "before it may react, the outcome has no noise in them, or the results "
                "were saved by an older release."
            )
        return Bounds(sections["drift"], self.use_t, check_alpha(alpha), leads)

    @property
    def _axis(self) -> str:
        logged = "log mean of " * ("Family" in dict(self._fit.left))
        return f"Effect on {logged}{self._fit.names.outcome}"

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

    def plot_event_study(
        self, alpha: float = 0.05, *, window: Any = None, balanced: bool = False
    ) -> Any:
        """Plot the effects against the time since adoption, with a uniform band.

        Parameters
        ----------
        alpha : float
            The chance that the band misses anywhere, and that each bar misses.
        window, balanced
            As in `aggregate`. The results of a window plot that window.

        Returns
        -------
        matplotlib.figure.Figure
        """
        events: Any = self
        if window is not None or balanced or "window" not in self._fit.sections:
            events = self.aggregate("event", window=window, balanced=balanced)
        time, base = event_times(events._fit.estimates), self._base
        first, last = events._fit.sections.get("window", (base, base))
        columns = (
            events.params,
            events.conf_int(alpha),
            events.simultaneous_conf_int(alpha),
        )
        table = pd.DataFrame(np.column_stack(columns), time)
        if shown := first <= base <= last and base not in time:
            table.loc[base] = 0.0
        table = table.sort_index()
        coef, low, high, lower, upper = (table[j] for j in range(5))
        figure, axes = plots.subplots(figsize=(7.5, 4.5))
        level, rest = f"{100 * (1 - alpha):g}%", table.index.isin(time)
        axes.axhline(0, color="k", linewidth=0.8)
        if table.index[0] < 0 <= table.index[-1]:
            axes.axvline(-0.5, color="0.5", linewidth=0.8, linestyle=":")
        band = f"{level} uniform band"
        axes.fill_between(table.index, lower, upper, alpha=0.2, linewidth=0, label=band)
        bars = np.array([coef - low, high - coef])[:, rest]
        label = f"Effect, with its own {level} interval"
        axes.errorbar(table.index[rest], coef[rest], bars, fmt="o", label=label)
        if shown:
            axes.plot(base, 0, "o", color="C0", mfc="white", label="Reference period")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_xlabel("Periods since adoption")
        axes.set_ylabel(plots.plain(self._axis))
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
