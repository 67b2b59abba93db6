"""What the command-line studies share."""

import argparse
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from orthoreg.errors import OrthoregWarning
from orthoreg.models.orthogmm import OrthoGMM
from orthoreg.simulation.runner import monte_carlo

Z_95 = 1.959964


def quiet_fit(data: pd.DataFrame, **options: Any) -> tuple[Any, bool]:
    """Fit y on d and every other column; say whether it warned, but do not warn."""
    model = OrthoGMM.from_formula(
        "y ~ treat(d) + nuisance(...)",
        data,
        cluster="cluster" if "cluster" in data else None,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OrthoregWarning)
        results = model.fit(progress=False, **options)
    # Threads would see each other's caught warnings.
    return results, bool(results.warnings)


def count(text: str) -> int:
    """Parse a whole number of at least zero."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_options(
    parser: argparse.ArgumentParser, runs: int, runs_in: Any = None
) -> None:
    """Add the options of a Monte Carlo study; `runs_in` is a group for --runs."""
    (runs_in or parser).add_argument(
        "--runs", type=count, default=runs, help="runs per cell"
    )
    parser.add_argument("--seed", type=count, default=0)
    parser.add_argument("--jobs", type=int, default=-1, help="default: every core")
    parser.add_argument("--csv", type=Path, help="also write every run to this file")


def simulate(
    trial: Callable[..., Any],
    cells: Iterable[Mapping[str, Any]],
    options: argparse.Namespace,
) -> pd.DataFrame:
    """Run a trial in every cell, as the options of `add_options` ask."""
    runs = monte_carlo(
        trial, options.runs, cells, seed=options.seed, n_jobs=options.jobs
    )
    if options.csv:
        runs.to_csv(options.csv, index=False)
    return runs


def markdown(table: pd.DataFrame) -> str:
    """Lay out a table of text."""
    rows = [list(table), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
