"""What ``optimize()`` gives."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from orthoreg.notes import Note, listing
from orthoreg.results.plots import ZERO, plain, subplots
from orthoreg.results.sections import Section
from orthoreg.results.tables import Facts, Summary, interval_headings

LIMITS = "none", "lower bound", "upper bound", "lowest seen", "highest seen", "kept"
_MEANINGS = (
    "an interior optimum",
    "at the lower bound",
    "at the upper bound",
    "at the lowest price seen",
    "at the highest price seen",
    "kept for want of data",
)
_GAIN = (
    "Prices that are chosen by noisy estimates look better than they are. At face "
    "value, they would change profit by {:+.2%}; the table allows for that in "
    "profit alone."
)
_ALONE = Note(
    "Each row is priced on its own, with its other columns held fixed. Sales that move "
    "between the rows are not counted."
)


@dataclass(frozen=True, repr=False, eq=False)
class PricePlan:
    """New prices, and their gain. It comes from ``optimize()``.

    Attributes
    ----------
    table : DataFrame
        On the rows' index: the ``present`` and the new ``price``, the ``cost``, the
        ``elasticity`` at the new price, the ``limit`` that stopped it or ``"none"``,
        and whether demand is too ``inelastic`` for an interior optimum.
    profit : Series
        Its ``change``, as a share of the present profit, ``ci_lower`` and ``ci_upper``.
    """

    table: pd.DataFrame
    profit: pd.Series
    totals: pd.DataFrame  # at face value, as `scenario` gives them
    labels: Any  # each row's level if the effects are by level, or else its index
    names: tuple[Any, str]  # of the price and of the outcome
    bounds: tuple[float, float]
    alpha: float
    remarks: tuple[Note, ...]

    @property
    def prices(self) -> pd.Series:
        """The new prices, on the rows' index."""
        return self.table["price"].rename(self.names[0])

    @property
    def notes(self) -> list[str]:
        """The sentences under the summary's tables."""
        return [note.text for note in self._notes()]

    def _notes(self) -> list[Note]:
        found = [Note(_GAIN.format(self.totals.loc["profit", "change"]))]
        if (inelastic := self.table["inelastic"].to_numpy()).any():
            found.append(
                Note(
                    f"In {self._some(inelastic)}, demand is inelastic even at the "
                    "highest price allowed, so only that limit stops it. If that is "
                    "hard to believe, look for an omitted confounder."
                )
            )
        for limit, meaning in zip(LIMITS[1:], _MEANINGS[1:], strict=True):
            if (rows := (self.table["limit"] == limit).to_numpy()).any():
                found.append(Note(f"{meaning.capitalize()}, {self._some(rows)}."))
        return sorted([*found, _ALONE, *self.remarks], key=lambda x: not x.warning)

    def _some(self, rows: Any) -> str:
        count = f"{rows.sum():,} of {len(rows):,} rows"
        names = listing(list(dict.fromkeys(self.labels[rows])), 3)
        return count if rows.all() else f"{count} ({names})"

    def summary(self) -> Summary:
        """Summarise the gain, and where the prices stopped.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        table, (price, outcome) = self.table, self.names
        left = [("Dep. Variable", outcome), ("Price", str(price))]
        right = [("Rows", str(len(table)))]
        right += [("Bounds", "{:g} to {:g} times".format(*self.bounds))]
        totals = self.totals.copy()
        totals.loc["profit", self.profit.index] = self.profit
        before = totals.loc["profit", "before"]
        totals.loc["profit", "after"] = before + abs(before) * self.profit["change"]
        for column in self.profit.index:
            totals[column] = totals[column].map("{:+.2%}".format)
        ends = interval_headings(self.alpha)
        changes = (table["price"] / table["present"] - 1).groupby(
            table["limit"].to_numpy()
        )
        limits = pd.DataFrame({"rows": changes.size(), "mean change": changes.mean()})
        limits["mean change"] = limits["mean change"].map("{:+.1%}".format)
        limits = limits.loc[[x for x in LIMITS if x in limits.index]]
        limits = limits.rename(dict(zip(LIMITS, _MEANINGS, strict=True)))
        tables = [
            Facts.of(left, right, "Prices for the Greatest Profit"),
            Section(totals, "Total", ends).table(),
            Section(limits, "New price").table(),
        ]
        notes = [x.shown for x in self._notes()]
        return Summary([table for table in tables if table], notes)

    def plot(self) -> Any:
        """Plot each row's change in price against its elasticity, and the gain.

        Returns
        -------
        matplotlib.figure.Figure
        """
        figure, (left, right) = subplots(1, 2, figsize=(10, 4.2), width_ratios=[3, 2])
        table = self.table
        changes = 100 * (table["price"] / table["present"] - 1)
        style = {"markersize": 6 if len(table) < 300 else 2, "alpha": 0.7}
        for j, limit in enumerate(LIMITS):
            if (rows := (table["limit"] == limit).to_numpy()).any():
                points = table["elasticity"][rows], changes[rows]
                left.plot(*points, "o", color=f"C{j}", label=_MEANINGS[j], **style)
        left.set(xlabel="Elasticity at the new price", title="New prices")
        left.set_ylabel(f"Change in {plain(self.names[0])}, %")
        left.axhline(0, **ZERO)
        left.legend()
        rows = pd.concat([self.totals[:2][self.profit.index], self.profit.to_frame().T])
        change, lower, upper = 100 * rows.to_numpy().T
        right.errorbar(
            change, list(rows.index), xerr=[change - lower, upper - change], fmt="o"
        )
        right.set(
            title=f"Totals, with {1 - self.alpha:.0%} intervals", xlabel="Change, %"
        )
        right.set_ylim(2.5, -0.5)
        right.axvline(0, **ZERO)
        return figure

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().as_html()
