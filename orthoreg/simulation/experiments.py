"""Redraw the three experiments of Mackey, Syrgkanis and Zadik (2018)."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import Lasso

from orthoreg import plr
from orthoreg.extras import require
from orthoreg.moments import Power
from orthoreg.simulation.designs import DISCOUNT_MOMENTS, EFFECT, FORMULA, sparse_draw
from orthoreg.simulation.study import Setting, quiet_fit

_MAIN, _MAIN_SPARSITY = (5000, 1000), 100
_SPARSITIES = {
    (2000, 2000): (10, 25, 50, 100),
    (2000, 5000): (10, 25, 50, 100),
    _MAIN: (20, _MAIN_SPARSITY, 200, 400),
}
# What the paper's design owes to its fixed penalty, and to its Gaussian controls.
_CAVEATS: dict[str, dict[str, Any]] = {
    "cross-validated lasso": {"n": 5000, "p": 1000, "sparsity": 100, "tuned": True},
    "Gaussian controls": {"n": 2000, "p": 400, "sparsity": 60},
    "rare binary controls": {"n": 2000, "p": 400, "sparsity": 60, "prevalence": 0.05},
}
_HISTOGRAM_RUNS = 5  # times as many, as a histogram needs more than a mean does
_KNOWN = Power(3, noise_moments=DISCOUNT_MOMENTS)
_LABELS = {
    "first": "first order",
    _KNOWN.name: "r = 3, known moments",
    "kurtosis": "kurtosis",
    "skewness": "skewness",
    "stein": "stein",
}


def settings(options: argparse.Namespace) -> list[Setting]:
    """List the paper's designs, and the caveats."""
    require("matplotlib.figure", "plot")  # before the work, not after it
    options.output.mkdir(parents=True, exist_ok=True)
    designs: list[Setting] = []
    for (n, p), sparsities in _SPARSITIES.items():
        for sparsity in sparsities:
            designs.append({"caveat": "", "n": n, "p": p, "sparsity": sparsity})
            if (n, p) == _MAIN and sparsity == _MAIN_SPARSITY:
                designs[-1]["runs"] = _HISTOGRAM_RUNS * options.runs
    return designs + [{"caveat": name, **rest} for name, rest in _CAVEATS.items()]


def report(runs: pd.DataFrame, options: argparse.Namespace) -> list[pd.DataFrame]:
    """Write the figures, and give the numbers behind the second and the caveats."""
    paper, caveats = runs[runs.caveat == ""], runs[runs.caveat != ""]
    draw(paper, options.output)
    changed = _table(_statistics(caveats, ("moment", "caveat")), "Design")
    return [
        _table(_statistics(paper).loc[_MAIN], "Sparsity"),
        changed.set_index("Design").loc[list(_CAVEATS)].reset_index(),
    ]


def trial(
    seed: int,
    n: int,
    p: int,
    sparsity: int,
    prevalence: float | None = None,
    tuned: bool = False,
    caveat: str = "",
) -> pd.DataFrame:
    """Solve every moment on two folds, with the paper's penalty unless it is tuned.

    The caveat is only a label.
    """
    data, noise = sparse_draw(n, p, sparsity, seed, prevalence)
    lasso = "lasso" if tuned else Lasso(alpha=np.sqrt(np.log(p) / n))
    model = plr(FORMULA, data)
    results = quiet_fit(model, learner=lasso, moment=_KNOWN, folds=2, seed=seed)
    missed = results.resid_treatment["d"].to_numpy() - noise
    table = results.compare_moments()[["coef", "std_err"]]
    return table.assign(first_stage_error=np.sqrt(np.mean(missed**2)))


def draw(runs: pd.DataFrame, folder: Path) -> None:
    """Write the three figures."""
    stats = _statistics(runs)
    figures = {
        "histograms": _histograms(runs),
        "sparsity": _sparsity(stats.loc[_MAIN]),
        "shapes": _shapes(stats),
    }
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=80)


def _statistics(
    runs: pd.DataFrame, keys: tuple[str, ...] = ("n", "p", "moment", "sparsity")
) -> pd.DataFrame:
    error = runs.coef - EFFECT
    each = runs.assign(
        error=error, square=error**2, covers=error.abs() <= 1.96 * runs.std_err
    )
    return each.groupby(list(keys)).agg(
        bias=("error", "mean"),
        spread=("error", "std"),
        mse=("square", "mean"),
        coverage=("covers", "mean"),
        first_stage_error=("first_stage_error", "mean"),
        runs=("run", "size"),
    )


def _table(stats: pd.DataFrame, heading: str) -> pd.DataFrame:
    text = stats.apply(
        lambda row: f"{row.bias:+.3f} ({row.spread:.3f}), {row.coverage:.2f}", axis=1
    )
    table = text.unstack("moment")[list(_LABELS)].rename(columns=_LABELS)
    table.insert(0, "Runs", stats.runs.loc["first"])
    return table.rename_axis(heading).reset_index()


def _subplots(rows: int, columns: int, **options: Any) -> tuple[Any, Any]:
    figure = require("matplotlib.figure", "plot").Figure(
        figsize=(9.5, 3.2 * rows), layout="constrained"
    )
    return figure, figure.subplots(rows, columns, **options).ravel()


def _histograms(runs: pd.DataFrame) -> Any:
    main = runs[(runs.n == _MAIN[0]) & (runs.sparsity == _MAIN_SPARSITY)]
    shown = main[main.moment.isin(["first", "kurtosis"])]
    bins = np.histogram_bin_edges([*shown.coef, EFFECT], 40)
    figure, axes = _subplots(1, 2, sharex=True, sharey=True)
    for panel, name in zip(axes, ["first", "kurtosis"], strict=True):
        colour = f"C{list(_LABELS).index(name)}"
        panel.hist(shown.coef[shown.moment == name], bins, color=colour)
        panel.axvline(EFFECT, color="black", linestyle="--", label="true effect")
        panel.set(title=_LABELS[name], xlabel="estimate")
    axes[0].set_ylabel("runs")
    axes[0].legend(loc="upper center")
    return figure


def _lines(panel: Any, values: pd.Series, title: str, log: bool = False) -> None:
    for name, label in _LABELS.items():
        panel.plot(values.loc[name], marker="o", markersize=4, label=label)
    panel.set(title=title, xlabel="sparsity", yscale="log" if log else "linear")


def _sparsity(stats: pd.DataFrame) -> Any:
    figure, axes = _subplots(2, 2)
    _lines(axes[0], stats.bias, "bias")
    _lines(axes[1], stats.spread, "standard deviation")
    _lines(axes[2], stats.mse, "mean squared error", log=True)
    axes[3].plot(stats.first_stage_error.loc["first"], color="black", marker="o")
    axes[3].set(title="treatment's first stage: RMS error", xlabel="sparsity")
    axes[1].legend()
    return figure


def _shapes(stats: pd.DataFrame) -> Any:
    figure, axes = _subplots(1, len(_SPARSITIES), sharey=True)
    for panel, (n, p) in zip(axes, _SPARSITIES, strict=True):
        _lines(panel, stats.mse.loc[n, p], f"n = {n}, p = {p}", log=True)
    axes[0].set_ylabel("mean squared error")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5
    )
    return figure
