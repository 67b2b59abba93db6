"""Repeat a seeded trial, in parallel."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from orthoreg import OrthoregError


def monte_carlo(
    trial: Callable[..., Mapping[str, Any] | pd.DataFrame],
    runs: int,
    settings: Iterable[Mapping[str, Any]] | None = None,
    *,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Run a trial many times under each setting, and stack what it returns.

    Parameters
    ----------
    trial : callable
        Called as ``trial(seed, **setting)`` with an integer seed, from which it takes
        all its randomness. It returns a mapping, for one row, or a DataFrame, whose
        index is kept if it is named.
    runs : int
        The number of runs of each setting.
    settings : iterable of mappings, optional
        Keyword arguments for `trial`.
    seed : int
        A run's seed depends on this and on the run's number alone. So the numbers
        are the same for any `n_jobs`, and more runs or settings leave them unchanged.
    n_jobs : int, optional
        joblib workers. Any joblib backend works, Dask's too.
    progress : bool, optional
        Show a bar; by default, in a terminal only.

    Returns
    -------
    DataFrame
        The setting's values, ``run``, and the trial's columns.

    Examples
    --------
    >>> def trial(seed, n):
    ...     return {"mean": np.random.default_rng(seed).normal(size=n).mean()}
    >>> list(monte_carlo(trial, 50, [{"n": 10}, {"n": 1000}]))
    ['n', 'run', 'mean']
    """
    settings = [{}] if settings is None else list(settings)
    if not isinstance(runs, int | np.integer) or runs < 1 or not settings:
        raise OrthoregError(
            f"monte_carlo needs at least one run and one setting, not {runs!r} and "
            f"{len(settings)}."
        )
    seeds = np.random.SeedSequence(seed).generate_state(runs).tolist()
    jobs = [(dict(setting), run) for setting in settings for run in range(runs)]
    results = Parallel(n_jobs=n_jobs, return_as="generator")(
        delayed(_run)(trial, setting, run, seeds[run]) for setting, run in jobs
    )
    hidden = None if progress is None else not progress
    bar = tqdm(results, "Simulating", len(jobs), disable=hidden, unit="run")
    return pd.DataFrame([row for rows in bar for row in rows])


@functools.cache
def _threads() -> ThreadpoolController:
    import sklearn.ensemble  # noqa: F401  (loads the OpenMP runtime to be limited)

    return ThreadpoolController()


def _run(
    trial: Callable[..., Any], setting: dict[str, Any], run: int, seed: int
) -> list[dict[str, Any]]:
    # Sums depend on the number of threads in their last digits.
    with _threads().limit(limits=1):
        result = trial(seed, **setting)
    if isinstance(result, pd.DataFrame):
        result = result.reset_index(drop=not any(result.index.names))
        rows = result.to_dict("records")
    elif isinstance(result, Mapping):
        rows = [dict(result)]
    else:
        raise OrthoregError(
            f"A trial returns a mapping or a DataFrame, not {type(result).__name__}."
        )
    labels = {**setting, "run": run}
    if rows and (clash := sorted(labels.keys() & rows[0].keys())):
        raise OrthoregError(
            f"The trial returns {', '.join(clash)}, which monte_carlo fills in itself."
        )
    return [{**labels, **row} for row in rows]
