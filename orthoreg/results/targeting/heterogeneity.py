"""What ``results.heterogeneity()`` gives."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.crossfit.folds import is_count
from orthoreg.errors import OrthoregError
from orthoreg.inference.leverage import needs_t
from orthoreg.inference.simultaneous import check_alpha
from orthoreg.notes import Note, warn
from orthoreg.results.base import NoRowsError, OrthoResultsWrapper, make_results
from orthoreg.results.fit import Fit
from orthoreg.results.sections import Section
from orthoreg.results.tables import Facts, Summary, statistic
from orthoreg.results.targeting import figures
from orthoreg.results.targeting.controls import Controls
from orthoreg.results.targeting.holdout import Holdout
from orthoreg.results.targeting.learning import EffectModel
from orthoreg.results.targeting.policy import choose_rule
from orthoreg.results.targeting.report import SavedReport
from orthoreg.results.targeting.rows import FitRows
from orthoreg.results.targeting.rule import Rule

_ROWS_PER_GROUP, _MOST_GROUPS, _LISTED = 10, 50, 8
_HELD_OUT = (
    "The groups are of held-out rows, sorted by effects that were learnt without them. "
    "Group 1 is predicted to gain least."
)


def sorted_groups(fit: Fit, holdout: Holdout, count: int) -> Fit:
    """Give the record of ``groups(count)``."""
    labels, judges = holdout.signals.labels, holdout.judges
    names = [
        f"{f'{label}: ' * bool(labels[1:])}group {j + 1}"
        for label in labels
        for j in range(count)
    ]
    effects = holdout.groups(count, names)
    frequencies = holdout.sample.blocks.gather().frequencies
    nobs = judges.sum() if frequencies is None else judges @ frequencies
    return replace(
        fit.with_effects(effects),
        nobs=round(nobs),
        title="Average Effects in Sorted Groups",
        left=(*fit.left, ("Reported", "sorted groups")),
        use_t=fit.use_t or needs_t(effects.df),
        sections={},
        predictors={},
        notes=(Note(_HELD_OUT), *(note for note in fit.notes if note.warning)),
    )


@saved.record("heterogeneity")
@dataclass(frozen=True, repr=False, eq=False)
class Heterogeneity(SavedReport):
    """How an effect varies with the controls. It comes from ``heterogeneity()``."""

    controls: Controls
    model: EffectModel
    earlier: tuple[EffectModel, ...]  # of fewer rows
    factors: Floats  # of their squared gaps to the model, in its variance
    floor: Floats  # by arm, the part of the variance that all rows have
    tests: pd.DataFrame  # by arm
    fifths: Fit
    tables: dict[str, pd.DataFrame]
    remarks: tuple[Note, ...]
    rows: FitRows | None = field(default=None, compare=False)

    def effect(self, rows: Any = None, *, alpha: float = 0.05) -> Any:
        """Give the expected effect for rows like each of these, with an interval.

        The intervals cover most rows' effects, on average over the rows. They cover
        less often for an unusual row, and say nothing of one person's own response.

        Parameters
        ----------
        rows : DataFrame, optional
            pandas, polars or Dask, with the controls. By default the fit's own, each
            by the fold's model that was fitted without it.
        alpha : float
            The share of the intervals that may miss.

        Returns
        -------
        DataFrame
            ``effect``, ``std_err``, ``ci_lower`` and ``ci_upper``, on the rows' index;
            NaN where a control is missing. With several arms, each of those has a
            column per arm. It is lazy for Dask.
        """
        check_alpha(alpha)
        if rows is not None:
            return self.controls.apply(partial(self._of_frame, alpha), rows)
        own = self._need_rows("effect() without rows")
        table = self._table(own.x, own.pattern, alpha)
        return table.set_axis(own.frame.index[own.positions])

    def _of_frame(self, alpha: float, frame: pd.DataFrame) -> pd.DataFrame:
        x, positions = self.controls.of_frame(frame)
        table = self._table(x, self.model.pattern(x), alpha).set_axis(positions)
        return table.reindex(range(len(frame))).set_axis(frame.index)

    def _table(self, x: Floats, pattern: Floats, alpha: float) -> pd.DataFrame:
        effect = self.model.effects(pattern)
        error = np.sqrt(self.floor + self.spread(x, pattern) / 2)
        half = error * stats.t.isf(alpha / 2, self.fifths.effects.max_df)
        names: Any = ["effect", "std_err", "ci_lower", "ci_upper"]
        if len(self.tests) > 1:
            names = pd.MultiIndex.from_product([names, self.tests.index])
        values = np.hstack([effect, error, effect - half, effect + half])
        return pd.DataFrame(values, columns=names)

    def spread(self, x: Floats, pattern: Floats) -> Floats:
        """Estimate the variance of each row's effect, from the earlier models' gaps."""
        gaps = (
            (one.share * one.pattern(x) if one.share.any() else 0.0)
            - self.model.share * pattern
            for one in self.earlier
        )
        return np.tensordot(self.factors, np.square(list(gaps)), 1)

    def test(self) -> pd.Series:
        """Test whether the learnt effects predict the real ones, on held-out rows.

        Returns
        -------
        Series
            The t ``statistic`` and its one-sided ``pvalue``. With several arms they are
            of the clearest arm, with Bonferroni's allowance.
        """
        best = self.tests.iloc[self.tests["pvalue"].argmin()]
        pvalue = min(best["pvalue"] * len(self.tests), 1.0)
        return pd.Series({"statistic": best["statistic"], "pvalue": pvalue})

    def groups(self, count: int = 5) -> OrthoResultsWrapper:
        """Estimate the average effect in equal groups, by rising predicted effect.

        Parameters
        ----------
        count : int
            The number of groups.

        Returns
        -------
        results
            With an effect per group, or per arm and group, from held-out rows.
        """
        most = min(self.fifths.nobs // _ROWS_PER_GROUP, _MOST_GROUPS)
        if not is_count(count) or not 2 <= count <= max(most, 5):
            raise OrthoregError(
                f"groups() takes a count from 2 to {max(most, 5)}, not {count!r}."
            )
        if count == 5:
            return make_results(self.fifths)
        own = self._need_rows(f"groups({count})")
        return make_results(sorted_groups(own.fit, own.holdout, count))

    @property
    def importance(self) -> pd.Series:
        """Each column's share of the effect's variation; all 0 if none was found.

        It is how far the effects move when the column is shuffled.
        """
        return self.tables["importance"]["importance"].copy()

    @property
    def notes(self) -> list[str]:
        """The sentences under the summary's tables."""
        return [note.text for note in (*self.remarks, *self.fifths.notes)]

    def policy(
        self, cost: Any = 0, budget: float | None = None, depth: int | None = None
    ) -> Rule:
        """Choose whom to treat, for the greatest mean outcome net of cost.

        Parameters
        ----------
        cost : float, str or Series
            Of treating a row, in the outcome's units: a number, a column's name, or a
            named Series on the data's index.
        budget : float, optional
            The greatest share of the rows, by their weights, to treat.
        depth : int, optional
            Asks for a tree of at most so many questions in turn, from 1 to 4.

        Returns
        -------
        Rule
        """
        rows = self._need_rows("policy()")
        rule = choose_rule(self.controls, self.model, rows, cost, budget, depth)
        warn(note for note in rule.remarks if note not in rows.fit.notes)
        return rule

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarise the learnt effects, their test, the sorted groups and the columns.

        Parameters
        ----------
        alpha : float
            One less the confidence level.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        fit, test, leading = self.fifths, self.test(), self.importance[:_LISTED]
        left = [("Dep. Variable", fit.names.outcome)]
        left += [("Columns Searched", str(len(self.importance)))]
        left += [("Held-out Rows", str(fit.nobs))]
        right = [("Effect Varies", "yes" if self.model.share.any() else "not found")]
        right += [("Held-out t", statistic(test["statistic"]))]
        right += [("Prob (t)", statistic(test["pvalue"]))]
        effects = self.tables["effects"].copy()
        effects.insert(0, "average", self.model.level)
        leading = leading[leading >= 0.0005].to_frame()
        tables = [
            Facts.of(left, right, "Heterogeneous Effects"),
            Section(effects, "Learnt effects").table(),
            self.groups().summary(alpha=alpha).tables[1],
            Section(leading, "Column", statistics=("importance",)).table(),
        ]
        each = (*self.remarks, *fit.notes)
        notes = [x.shown for x in each]
        return Summary([table for table in tables if table], notes)

    def plot(self) -> Any:
        """Plot the sorted groups, the gain curve, and the effect along leading columns.

        Returns
        -------
        matplotlib.figure.Figure
        """
        groups, outcome = self.groups().summary_frame(), self.fifths.names.outcome
        gains, along = self.tables["gains"], self.tables["along"]
        return figures.effects(groups, gains, along, self.model.level, outcome)

    def _need_rows(self, what: str) -> FitRows:
        if self.rows is None:
            raise NoRowsError(
                f"{what} needs the fit's rows, which a saved file does not keep. Call "
                "it before saving, and save what it gives."
            )
        return self.rows

    def _to_state(self) -> dict[str, Any]:
        state = {key: x for key, x in vars(self).items() if key != "rows"}
        nobs = self.fifths.nobs if self.rows is None else self.rows.fit.nobs
        return {key: saved.WithoutRows(x, nobs) for key, x in state.items()}
