"""Measure how often the Gaussianity and dependence tests reject a true null."""

import argparse
from typing import Any

import pandas as pd

from orthoreg.simulation import study
from orthoreg.simulation.designs import NOISES, grid_data

_LEVEL = 0.05
_CELLS: list[dict[str, Any]] = [
    *({"clusters": 0, "p": 10, "noise": noise} for noise in NOISES),
    {"clusters": 20, "p": 10, "noise": "gaussian"},
    {"clusters": 50, "p": 10, "noise": "gaussian"},
    {"clusters": 50, "p": 10, "noise": "discount"},
    {"clusters": 200, "p": 10, "noise": "discount"},
    *(
        {"clusters": 50, "p": 50, "noise": noise}
        for noise in ("gaussian", "exponential")
    ),
]


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this study's options."""
    study.add_options(parser, runs=1000)


def run(options: argparse.Namespace) -> None:
    """Print the table."""
    runs = study.simulate(trial, _CELLS, options)
    rates = (
        runs.assign(rejects=runs.pvalue < _LEVEL)
        .groupby(["clusters", "p", "noise", "test"], sort=False)
        .rejects.mean()
        .map("{:.3f}".format)
        .reset_index()
    )
    rates["clusters"] = rates.clusters.map(lambda count: count or "none")
    labels = ["Clusters", "Controls", "Noise", "Test", "Rejects at 5%"]
    print(study.markdown(rates.set_axis(labels, axis=1)))


def trial(seed: int, clusters: int, noise: str, **design: Any) -> pd.DataFrame:
    """Give the p-value of each test whose null holds in this draw."""
    data = grid_data("linear", noise, clusters=clusters or None, **design, seed=seed)
    results, _ = study.quiet_fit(data, learner="lasso", seed=seed)
    pvalues = {"dependence": results.test_dependence().pvalue.iloc[0]}
    if noise == "gaussian":
        pvalues.update(results.test_normality().loc["d"].pvalue.items())
    return pd.DataFrame({"test": list(pvalues), "pvalue": list(pvalues.values())})
