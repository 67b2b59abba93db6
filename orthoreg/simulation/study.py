"""The one runner of the command-line studies: flags, runs and the printed table."""

import argparse
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.simulation.runner import monte_carlo

Setting = dict[str, Any]  # a trial's keyword arguments
_QUICK_RUNS = 5


@dataclass(frozen=True)
class Study:
    """A trial, repeated under each of a list of settings.

    `settings` and `report` read the parsed command line. A setting with the key
    ``runs`` is run that often, and not as ``--runs`` says. `flags` has the study's own
    options, as the arguments of ``add_argument``. `report` turns the runs into tables,
    in place of `summarise`.
    """

    about: str
    trial: Callable[..., Any]
    settings: Callable[[argparse.Namespace], list[Setting]]
    runs: int
    flags: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    report: Callable[..., list[pd.DataFrame]] | None = None

    def configure(self, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add the flags that all studies have, and this one's own."""
        size = parser.add_mutually_exclusive_group()
        size.add_argument("--runs", type=count, default=self.runs, help="per design")
        size.add_argument(
            "--quick",
            action="store_const",
            const=_QUICK_RUNS,
            dest="runs",
            help=f"the same as --runs {_QUICK_RUNS}",
        )
        parser.add_argument("--seed", type=count, default=0)
        parser.add_argument("--jobs", type=int, default=-1, help="default: every core")
        parser.add_argument(
            "--csv", type=Path, help="also write every run to this file"
        )
        for flag, arguments in self.flags.items():
            parser.add_argument(flag, **arguments)
        return parser

    def run(self, options: argparse.Namespace) -> None:
        """Run every setting, and print the tables."""
        if options.csv and not options.csv.parent.is_dir():
            raise OrthoregError(f"There is no folder {options.csv.parent} for --csv.")
        batches = itertools.groupby(
            map(dict, self.settings(options)), lambda x: x.pop("runs", options.runs)
        )
        common = {"seed": options.seed, "n_jobs": options.jobs}
        runs = pd.concat(
            [monte_carlo(self.trial, size, batch, **common) for size, batch in batches],
            ignore_index=True,
        )
        if options.csv:
            runs.to_csv(options.csv, index=False)
        tables = self.report(runs, options) if self.report else [summarise(runs)]
        print(*map(markdown, tables), sep="\n\n")


def cross(**levels: Iterable[Any]) -> list[Setting]:
    """Give a setting for each combination of the levels."""
    combinations = itertools.product(*levels.values())
    return [dict(zip(levels, values, strict=True)) for values in combinations]


def count(text: str) -> int:
    """Parse a whole number of at least zero."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def some_of(names: Iterable[str], default: Sequence[str] = ()) -> dict[str, Any]:
    """Describe a flag that picks among the names; all of them, unless a default."""
    choices = list(names)
    return {"nargs": "+", "choices": choices, "default": list(default) or choices}


def quiet_fit(model: Any, **options: Any) -> Any:
    """Fit with no progress bar, and leave any warnings in the results."""
    with warnings.catch_warnings(action="ignore", category=OrthoregWarning):
        return model.fit(progress=False, **options)


def covers(intervals: pd.DataFrame, truth: Any) -> Any:
    """Tell for each row whether the truth lies between the last two columns."""
    lower, upper = intervals.to_numpy(float).T[-2:]
    return (lower <= truth) & (truth <= upper)


def measure(results: Any, truth: float) -> dict[str, Any]:
    """Give the first effect's error, and whether its 95% interval covers."""
    return {
        "error": results.params.iloc[0] - truth,
        "std_err": results.bse.iloc[0],
        "covers": covers(results.conf_int(), truth)[0],
        "warns": bool(results.warnings),
    }


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Give a row of text for each setting.

    The columns before ``run`` are the setting; those that never vary are left out.
    ``error`` gives a bias and a root mean squared error, and a column such as
    ``oracle_error`` the latter alone. Any other column gives its mean.
    """
    at = runs.columns.get_loc("run")
    keys = [key for key in runs.columns[:at] if runs[key].nunique() > 1]
    keys = keys or [runs.columns[0]]
    values = runs.iloc[:, at + 1 :].astype(float)
    labels = [runs[key] for key in keys]
    means = values.groupby(labels, sort=False).mean()
    roots = np.sqrt((values**2).groupby(labels, sort=False).mean())

    table = values.groupby(labels, sort=False).size().to_frame("runs")
    for name in values:
        if name == "error":
            table["bias"] = _text(means[name], 4)
        if name.endswith("error"):
            table[name.removesuffix("error") + "RMSE"] = _text(roots[name], 4)
        else:
            table[name] = _text(means[name], 4 if name.endswith("std_err") else 3)
    return table.reset_index().rename(columns=_heading)


def _text(values: pd.Series, digits: int) -> pd.Series:
    return values.map(lambda value: "" if np.isnan(value) else f"{value:.{digits}f}")


def _heading(name: str) -> str:
    return name[0].upper() + name[1:].replace("_", " ")


def markdown(table: pd.DataFrame) -> str:
    """Lay out a table of text."""
    rows = [list(table), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
