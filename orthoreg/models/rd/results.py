"""The results of `rd`, and their plot."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial import polynomial

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.inference.covariance import sum_by
from orthoreg.models.rd.sides import Sides
from orthoreg.results import EffectResults, plots
from orthoreg.saved import record

_BINS = 20  # on each side, at most


def picture(
    rows: Design,
    sides: Sides,
    cutoff: float,
    columns: Floats,
    near: Floats,
    degree: int,
) -> dict[str, Any]:
    """Give binned means of some `columns`, and their fits with the weights `near`."""
    x, means, lines = sides.x, [], []
    width = np.abs(x[near > 0]).max()
    for side in (x < 0, x >= 0):
        own = np.flatnonzero(side & (np.abs(x) <= 2 * width))
        place = (np.abs(x[own]) / (2 * width)).clip(max=1 - 1e-9)
        bins = (place * np.clip(len(own) // 20, 4, _BINS)).astype(int)
        values = np.c_[np.ones(len(own)), x[own], columns[own]]
        sums = sum_by(bins, values * rows.row_weights[own, None])[1]
        means.append(sums[:, 1:] / sums[:, :1])
        own = np.flatnonzero(side & (near > 0))
        coef = polynomial.polyfit(
            x[own] / width, columns[own], degree, w=near[own] ** 0.5
        )
        grid = np.linspace(min(x[own].min(), 0), max(x[own].max(), 0), 30)
        lines.append(np.c_[grid, polynomial.polyval(grid / width, coef).T])
    for table in (*means, *lines):
        table[:, 0] = cutoff + sides.turn * table[:, 0]
    return {"means": np.vstack(means), "lines": np.array(lines), "cutoff": cutoff}


@record("results", "rd")
class CutoffResults(EffectResults):
    """Results of `rd`: the bias-corrected estimate, with its robust error."""

    _lacking = "rd fits only the rows near the cutoff. See bandwidth and plot()."

    @property
    def bandwidth(self) -> float:
        """How far from the cutoff the rows count, in the running variable's units."""
        return float(self._fit.sections["sides"].frame["bandwidth"].iloc[0])

    @property
    def jumps(self) -> pd.DataFrame:
        """The estimate before its bias is corrected, and those of its parts."""
        return self._fit.sections["jumps"].frame.copy()

    def plot(self) -> Any:
        """Plot binned means near the cutoff, with the local fit on each side.

        The outcome is net of the controls. A fuzzy design shows the treatment too.

        Returns
        -------
        matplotlib.figure.Figure
        """
        fit, drawn = self._fit, self._fit.sections["picture"]
        means, lines, cutoff = drawn["means"], drawn["lines"], drawn["cutoff"]
        names = fit.names.targets[: means.shape[1] - 1]
        size = 7.5, 2 + 2.5 * len(names)
        figure, panels = plots.subplots(
            len(names), figsize=size, sharex=True, squeeze=False
        )
        for j, (axes, name) in enumerate(zip(panels[:, 0], names, strict=True), 1):
            axes.plot(means[:, 0], means[:, j], "o", markersize=4, label="Binned means")
            for line, label in zip(lines, ("Local fit", None), strict=True):
                axes.plot(line[:, 0], line[:, j], color="C1", linewidth=2, label=label)
            axes.axvline(cutoff, linestyle="dashed", **plots.ZERO)
            axes.set_ylabel(plots.plain(name) + ", adjusted" * bool(fit.names.controls))
        axes.set_xlabel(plots.plain(dict(fit.left)["Running"]))
        if drawn["dates"]:  # matplotlib counts days from 1970 too
            axes.xaxis_date()
        entries = axes.get_legend_handles_labels()
        figure.legend(*entries, loc="outside upper center", ncols=2, frameon=False)
        return figure
