"""What ``policy()`` gives: a rule that gives each row an arm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from orthoreg import saved
from orthoreg._typing import Floats, Ints
from orthoreg.inference.effects import Effects
from orthoreg.notes import Note, amount
from orthoreg.results.new_rows import costs
from orthoreg.results.sections import Section
from orthoreg.results.tables import Facts, Summary, interval_headings
from orthoreg.results.targeting import figures, tree
from orthoreg.results.targeting.controls import Controls
from orthoreg.results.targeting.learning import EffectModel
from orthoreg.results.targeting.report import SavedReport

_GAINS = (
    "Gains are per row and net of cost, over treating nobody. They are measured on "
    "held-out rows, by rules that were chosen in the same way without those rows."
)
_EFFECTS = "The net effects are the learnt ones, less the cost. They are not held out."


@saved.record("decision", "score")
@dataclass(frozen=True)
class ScoreRule:
    """Give a row its best arm, if that arm's net effect is above the `least`."""

    model: EffectModel
    step: float  # between the two values of a treatment whose effect is per unit
    ties: Floats  # a direction in the controls, by which equal effects are ordered
    tiny: float
    least: float = 0.0

    @classmethod
    def of(cls, model: EffectModel, step: float, net: Floats, x: Floats) -> "ScoreRule":
        """Make the rule with no budget, for rows with these effects and controls."""
        spread = np.ptp(x, axis=0)
        ties = 1e3 * np.sqrt(np.arange(len(spread)) + np.pi)
        ties /= np.where(spread > 0, spread, np.inf)
        return cls(model, step, ties, 1e-7 * float(np.abs(net).mean()))

    def priority(self, net: Floats, x: Floats) -> Floats:
        """Give the best net effect, less a little so that a budget can part equals."""
        return net.max(axis=1) - self.tiny * (x @ self.ties % 1)

    def arms(self, net: Floats, x: Floats) -> Ints:
        """Give each row's arm."""
        # Half a step keeps the last row out, however its sums are rounded.
        treated = self.priority(net, x) > self.least + 1e-5 * self.tiny
        return (net.argmax(axis=1) + 1) * treated

    def decide(self, controls: Controls, cost: Any, frame: pd.DataFrame) -> pd.Series:
        """Give the arms of a frame's complete rows, by position."""
        x, positions = controls.of_frame(frame)
        effects = self.step * self.model.effects(self.model.pattern(x))
        own = costs(frame, cost)[positions]
        return pd.Series(self.arms(effects - own[:, None], x), positions)[
            ~np.isnan(own)
        ]


@saved.record("decision", "tree")
@dataclass(frozen=True)
class TreeRule:
    """A `tree` on some factors' values and, after them, the cost."""

    factors: tuple[str, ...]
    tree: Any

    def decide(self, controls: Controls, cost: Any, frame: pd.DataFrame) -> pd.Series:
        """Give the arms of a frame's complete rows, by position."""
        values, positions = controls.values(frame, self.factors)
        asked = tree.asked(self.tree)
        own = costs(frame, cost if len(self.factors) in asked else 0)[positions]
        arms = tree.arms_of(self.tree, np.vstack([values, own]))
        return pd.Series(arms, positions)[~np.isnan(own)]

    def words(self, controls: Controls, cost: Any, path: tree.Path) -> str:
        """Write the way to a leaf, in the columns' own names and labels."""
        parts = []
        for j in dict.fromkeys(column for column, *_ in path):
            asked = [step[1:] for step in path if step[0] == j]
            if j == len(self.factors):
                parts.append(_range(str(cost), asked, "{:.15g}".format))
                continue
            factor, show = self.factors[j], partial(controls.show, self.factors[j])
            name, coding = controls.label(factor), controls.encoder.codings[factor]
            if (levels := controls.levels(factor)) is not None:
                parts.append(_among(name, asked, len(levels), show))
            else:
                parts.append(
                    _range(name, asked, show, getattr(coding, "indicator", False))
                )
        return " and ".join(parts) or "all rows"


def _range(
    name: str, asked: list[Any], show: Callable[[float], str], gaps: bool = False
) -> str:
    """Write the questions on a number, which may have `gaps`."""
    lows, highs = ([cut for cut, answer in asked if answer == x] for x in (False, True))
    low, high = max(lows, default=-np.inf), min(highs, default=np.inf)
    if high == -np.inf:
        return f"{name} is missing"
    if high == np.inf:
        return f"{name} is not missing" if low == -np.inf else f"{name} > {show(low)}"
    text = f"{f'{show(low)} < ' if low > -np.inf else ''}{name} <= {show(high)}"
    return f"({text} or missing)" if gaps and not lows else text


def _among(
    name: str, asked: list[Any], count: int, show: Callable[[float], str]
) -> str:
    own = [x for x in range(count) if all((x in some) == yes for some, yes in asked)]
    rest = [x for x in range(count) if x not in own]
    if len(own) == 1:
        return f"{name} = {show(own[0])}"
    verb, shown = ("in", own) if len(own) <= max(len(rest), 3) else ("not in", rest)
    return f"{name} {verb} ({', '.join(map(show, shown))})"


@saved.record("rule")
@dataclass(frozen=True, repr=False, eq=False)
class Rule(SavedReport):
    """Whom to treat. It comes from `Heterogeneity.policy`."""

    controls: Controls
    decision: ScoreRule | TreeRule
    arms: tuple[Any, ...]  # the treatment's values, the reference's first
    cost: Any
    budget: float | None
    depth: int | None
    gains: Effects
    parts: pd.DataFrame
    outcome: str
    remarks: tuple[Note, ...]
    # The fit's rows, by which a function that holds them is known. It is not saved.
    nobs: int | None = field(default=None, compare=False)

    def _to_state(self) -> dict[str, Any]:
        state = {key: x for key, x in vars(self).items() if key != "nobs"}
        if self.nobs is None:  # it was loaded, and so holds none
            return state
        return {key: saved.WithoutRows(x, self.nobs) for key, x in state.items()}

    def predict(self, rows: Any) -> Any:
        """Give each row its arm, as a value of the treatment.

        A budget fixes the bar that a row must pass, so the share of new rows that pass
        it may differ.

        Parameters
        ----------
        rows : DataFrame
            pandas, polars or Dask, with the controls and any column of costs. A tree
            needs only the columns that it asks about.

        Returns
        -------
        Series
            On the rows' index; NaN where a value is missing. It is lazy for Dask.
        """
        return self.controls.apply(self._of_frame, rows)

    def _of_frame(self, frame: pd.DataFrame) -> pd.Series:
        arms = self.decision.decide(self.controls, self.cost, frame)
        found = pd.Series(self.arms, name="arm").take(arms).set_axis(arms.index)
        return found.reindex(range(len(frame))).set_axis(frame.index)

    @property
    def value(self) -> pd.DataFrame:
        """The gain per row, net of cost, of the ``rule`` and of treating ``everyone``.

        The columns are ``gain``, ``std_err``, ``ci_lower`` and ``ci_upper``. They come
        from held-out rows. With several arms, everyone gets the best on average.
        """
        return self._value(0.05)[:2]

    def _value(self, alpha: float) -> pd.DataFrame:
        table = self.gains.table(np.array([[1.0, 0], [0, 1], [1, -1]]), alpha)
        names = ["rule", "everyone", "rule less everyone"]
        return table.rename(columns={"effect": "gain"}).set_axis(names)

    def _parts(self) -> pd.DataFrame:
        parts = self.parts.assign(arm=[str(self.arms[x]) for x in self.parts["arm"]])
        if self.depth is None:
            return parts.drop(columns="rows").set_index("arm")
        return parts.set_index("rows")

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarise the rule and its value.

        Parameters
        ----------
        alpha : float
            One less the confidence level.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        kind = "by learnt effect" if self.depth is None else f"tree, depth {self.depth}"
        cost = self.cost if isinstance(self.cost, str) else amount(self.cost)
        budget = "none" if self.budget is None else f"{self.budget:.1%}"
        share = self.parts["share"][self.parts["arm"] > 0].sum()
        left = [("Dep. Variable", self.outcome), ("Rule", kind), ("Cost", cost)]
        right = [
            ("Untreated", str(self.arms[0])),
            ("Budget", budget),
            ("Share Treated", f"{share:.1%}"),
        ]
        title = "Arm" if self.depth is None else "Rows"
        ends = interval_headings(alpha)
        tables = [
            Facts.of(left, right, "Whom to Treat"),
            Section(
                self._parts(), title, {"net_effect": "net effect"}, ("share",)
            ).table(),
            Section(self._value(alpha), "Value", {"std_err": "std err"} | ends).table(),
        ]
        notes = [x.shown for x in self.remarks]
        return Summary([x for x in tables if x], [*notes, _GAINS, _EFFECTS])

    def plot(self) -> Any:
        """Plot the net effect in each leaf or arm, and the rule's value.

        Returns
        -------
        matplotlib.figure.Figure
        """
        treated = self.parts["arm"].to_numpy() > 0
        return figures.rule(self._parts(), treated, self.value, self.outcome)
