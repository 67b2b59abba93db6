"""Measure how often clustered errors reject a law that has no effect."""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy import signal

from orthoreg.errors import OrthoregWarning
from orthoreg.models.orthogmm import OrthoGMM
from orthoreg.simulation import study

_STATES, _YEARS, _PERSISTENCE = 50, 20, 0.8
_FORMULA = "y ~ treat(law) + nuisance(x) + absorb(state, year)"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this study's options."""
    study.add_options(parser, runs=1000)
    parser.add_argument("--learner", default="lasso")


def run(options: argparse.Namespace) -> None:
    """Print the table."""
    cells = [{"treated": n, "learner": options.learner} for n in (5, 10, 25)]
    runs = study.simulate(trial, cells, options)
    rates = runs.groupby(["treated", "cov_type"], sort=False)[
        ["rejects", "warns"]
    ].mean()
    table = rates.map("{:.3f}".format).reset_index()
    labels = [
        f"Treated of {_STATES}",
        "cov_type",
        "Rejects at 5%",
        "Warns of few clusters",
    ]
    print(study.markdown(table.set_axis(labels, axis=1)))


def panel(seed: int, treated: int) -> pd.DataFrame:
    """Draw states with AR(1) errors, some of which pass a law in one random year."""
    rng = np.random.default_rng(seed)
    state, year = np.divmod(np.arange(_STATES * _YEARS), _YEARS)
    shocks = rng.normal(size=(2, _STATES, _YEARS))
    shocks[..., 0] /= np.sqrt(1 - _PERSISTENCE**2)
    x, error = signal.lfilter([1], [1, -_PERSISTENCE], shocks).reshape(2, -1)
    effects = rng.normal(size=_STATES)[state] + rng.normal(size=_YEARS)[year]
    law = (state < treated) & (year >= rng.integers(5, _YEARS - 4))
    columns = {"state": state, "year": year, "law": 1.0 * law, "x": x}
    return pd.DataFrame(columns).assign(y=effects + x + error)


def trial(seed: int, treated: int, learner: str) -> pd.DataFrame:
    """Test the law under each covariance."""
    model = OrthoGMM.from_formula(_FORMULA, panel(seed, treated), cluster="state")
    rows = []
    for cov_type in ("cluster", "CR3"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OrthoregWarning)
            res = model.fit(
                learner=learner, cov_type=cov_type, seed=seed, progress=False
            )
        warns = any("very few clusters" in note for note in res.notes)
        rows.append((cov_type, res.pvalues["law"] < 0.05, warns))
    return pd.DataFrame(rows, columns=["cov_type", "rejects", "warns"])
