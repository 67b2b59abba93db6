"""How far a conclusion rests on parallel trends (Rambachan and Roth 2023).

If the gap between the arms' trends moves in each period by at most m times its largest
earlier move, the effect is off by at most m·|that move|·(the mean periods since the
base). The interval is the union, over the earlier moves and both signs, of the usual
intervals for the effect less such a bias. One of them is the true worst case, so the
union needs no further allowance.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from scipy import optimize, sparse

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.models.did.aggregates import Aggregates
from orthoreg.results import plots

MAX_LEADS = 100  # their covariance takes time that grows with their square


class Drift(TypedDict):
    """What results keep for ``sensitivity``."""

    effects: Effects  # the overall one, and then the leads from the base backwards
    distances: Floats  # of each from its base period, which is negative for a lead


def drift_of(repeats: Sequence[Aggregates], overall: Effects) -> Drift | None:
    """Give the overall effect beside the leads, if there are any."""
    first = repeats[0]
    cells, (events, whole) = first.first_stage.cells, ("event", "overall")
    steps = cells.cohorts.clock[cells.period] - cells.cohorts.clock[cells.base]
    distances = first.means[events].matrix @ steps
    leads, reached = [], 0.0
    # Where waves are uneven, two event times can lie about as far from their bases.
    for j in first.leads[::-1][:MAX_LEADS]:
        if distances[j] <= reached - 0.99:
            leads.append(j)
            reached = distances[j]
    if not leads:
        return None
    rows = sparse.csr_array(
        sparse.vstack([first.rows(whole), first.rows(events)[leads]])
    )
    names = [*overall.names, *(first.means[events].names[j] for j in leads)]
    found = Effects.median([one.map(rows, names) for one in repeats])
    # Two ways of clusters are joined for all the effects at once, which can move one.
    scale = np.r_[overall.std_err / max(found.std_err[0], 1e-300), np.ones(len(leads))]
    found = replace(found, cov=found.cov * np.outer(scale, scale))
    ahead = first.means[whole].matrix @ steps
    return Drift(effects=found, distances=np.r_[ahead, distances[leads]])


class Bounds:
    """The intervals of one fit, as functions of m."""

    def __init__(self, drift: Drift, use_t: bool, alpha: float, leads: Any) -> None:
        if leads is not None and not (
            isinstance(leads, int | np.integer) and 0 < leads <= MAX_LEADS
        ):
            raise OrthoregError(f"leads must be from 1 to {MAX_LEADS}, not {leads!r}.")
        self.effects = drift["effects"] if use_t else drift["effects"].with_z
        self.alpha, (ahead, *back) = alpha, drift["distances"]
        path = np.eye(1 + len(back))
        self.own, path[0] = path[0].copy(), 0.0  # the base's lead is zero
        moves = np.diff(path, axis=0) / np.diff([0, *back])[:, None]
        self.biases = ahead * np.vstack([moves[:leads], -moves[:leads]])

    def interval(self, m: float) -> tuple[float, float]:
        """Give the lower and the upper end."""
        table = self.effects.table(self.own + m * self.biases, self.alpha)
        return float(table["ci_lower"].min()), float(table["ci_upper"].max())

    def table(self, m: Any) -> pd.DataFrame:
        """Give the intervals for a number or a list."""
        values = np.atleast_1d(m)
        numbers = values.ndim == 1 and len(values) and values.dtype.kind in "iuf"
        if not (numbers and np.isfinite(values).all() and (values >= 0).all()):
            raise OrthoregError(
                f"m must be a number of 0 or more, or a list of them, not {m!r:.60}."
            )
        index, ends = pd.Index(values, name="m"), list(map(self.interval, values))
        table = pd.DataFrame(ends, index, ["ci_lower", "ci_upper"])
        table.attrs["breakdown"] = self.breakdown(0.0)
        return table

    def breakdown(self, null: float) -> float:
        """Give the least m whose interval holds `null`."""
        if not (isinstance(null, Real) and np.isfinite(float(null))):
            raise OrthoregError(f"null must be a number, not {null!r:.60}.")

        def margin(m: float) -> float:
            low, high = self.interval(m)
            return max(low - null, null - high)

        if margin(0.0) <= 0:
            return 0.0
        for high in 10.0 ** np.arange(7):
            if margin(high) < 0:
                return float(optimize.brentq(margin, 0.0, high, xtol=1e-10))
        return np.inf

    def plot(self, m: Any, null: float, label: str) -> Any:
        """Draw the intervals; by default, up to twice the breakdown."""
        least = self.breakdown(null)
        if m is None:
            m = np.linspace(0, 2 * least if 0 < least < np.inf else 2, 41)
        table = self.table(m).sort_index()
        figure, axes = plots.subplots(figsize=(7.5, 4.5))
        band, ends = f"{100 * (1 - self.alpha):g}% interval", table.to_numpy().T
        if len(table) > 10:
            axes.fill_between(table.index, *ends, alpha=0.25, linewidth=0, label=band)
        else:
            axes.vlines(table.index, *ends, linewidth=3, alpha=0.5, label=band)
        axes.axhline(self.effects.params[0], label="Estimate")
        axes.axhline(null, **plots.ZERO)
        if 0 < least <= table.index.max():
            style = {"color": "C3", "linestyle": "dashed", "linewidth": 1}
            axes.axvline(least, label=f"Reaches {null:g} at m = {least:.2g}", **style)
        axes.set_xlabel("m: drift in each period, over the largest before adoption")
        axes.set_ylabel(plots.plain(label))
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        return figure
