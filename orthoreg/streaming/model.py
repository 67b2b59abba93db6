"""OrthoSGD: the options, the current state, and checkpoints."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment

from orthoreg import saved
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.build import resolve, row_labels
from orthoreg.formula.columns import as_frame, check_frame
from orthoreg.inference.options import read_options
from orthoreg.notes import warn
from orthoreg.results import OrthoResultsWrapper, make_results
from orthoreg.saved import Foreign
from orthoreg.streaming import checkpoint, report
from orthoreg.streaming import learner as learners
from orthoreg.streaming import stream as streams
from orthoreg.streaming.engine import Method
from orthoreg.streaming.losses import read_loss
from orthoreg.streaming.options import (
    check_options,
    cluster_names,
    refuse_unknown,
    scope_of,
)
from orthoreg.streaming.results import StreamResults
from orthoreg.streaming.stream import WARM_UP, Stream, batch_model, conclude, feed
from orthoreg.streaming.warmup import WarmUp

_PIECE = 65_536  # rows of a shuffled frame that are copied at once


@saved.record("checkpoint")
class OrthoSGD:
    """Orthogonalized stochastic gradient descent, for data that keeps arriving.

    The model is E[y | x, w] = mean(θ′x + g(w)), with treatments x, controls w and g
    unknown. Each row is used once, memory does not grow with the rows, and there is
    nothing to tune. Results do not depend on how the rows are cut into chunks.

    Parameters
    ----------
    formula : str
        As for `orthoreg.plr`, without ``instrument()`` and ``absorb()``.
    loss : {"squared", "logistic", "poisson"} or Loss
        For a continuous outcome, a yes/no one, or a count or other amount that is
        never negative. For a loss of your own, see `orthoreg.streaming.Loss`.
    cluster : str or list of two, optional
        The column of rows that share shocks, or crossed columns, as in ``"a:b"``.
        Clusters may arrive together, as weeks do, or recur, as stores do. Memory then
        grows with their number.
    weights : str, optional
        The column of sampling or precision weights, as in `orthoreg.plr`. Rows of
        weight zero are dropped.
    cov_type : {"HC1", "HC0", "cluster", "CR3"}, optional
        By default "HC1" or, with `cluster`, "cluster". "CR3" is the jackknife for one
        way of clustering.
    gradient : {"orthogonal", "plugin"}
        "plugin" is the ordinary gradient. It is for comparison: its interval is not
        valid, and its results warn.
    seed : int
        Drives the basis, the folds, a learner's randomness and `fit`'s shuffle.
    learner : regressor with ``partial_fit``, optional
        Learns the nuisances from the standardised controls. It is copied. The
        default is ridge regression on a nonlinear basis that grows with the stream.
    missing : {"drop", "indicate", "raise"}, optional
        As in `orthoreg.plr`. By default, from row 4,096 on, a chunk is refused if gaps
        in the controls would then have cost over a fifth of the rows so far.
    eval_env : int or patsy.EvalEnvironment
        Where the formula's functions are looked up; 0 is the caller.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> model = OrthoSGD("units ~ treat(promo) + nuisance(season)", loss="poisson")
    >>> for _ in range(10):
    ...     season = rng.uniform(0, 6, 1000)
    ...     promo = rng.binomial(1, 0.4 + 0.3 * np.sin(season))
    ...     units = rng.poisson(np.exp(1 + 0.5 * promo + np.sin(season)))
    ...     chunk = pd.DataFrame({"units": units, "promo": promo, "season": season})
    ...     _ = model.partial_fit(chunk)
    >>> model.results().params.round(1).to_dict()
    {'promo': 0.5}
    """

    def __init__(
        self,
        formula: str,
        *,
        loss: Any = "squared",
        cluster: Any = None,
        weights: Any = None,
        cov_type: str | None = None,
        gradient: str = "orthogonal",
        seed: int = 0,
        learner: Any = None,
        missing: str | None = None,
        eval_env: int | EvalEnvironment = 0,
        **unknown: Any,
    ) -> None:
        resolved = read_loss(loss)
        refuse_unknown(unknown, batch_model(resolved))
        if not isinstance(eval_env, int | EvalEnvironment):
            raise OrthoregError("eval_env must be a depth or a patsy.EvalEnvironment.")
        if learner is not None:
            learners.check(learner, resolved, weighted=weights is not None)
            learner = Foreign(deepcopy(learner), "learner")
        env = EvalEnvironment.capture(eval_env, reference=1)
        self._scope = scope_of(formula, env, batch_model(resolved))
        self._options = {
            "formula": formula,
            "loss": loss if isinstance(loss, str) else Foreign(loss, "loss"),
            "gradient": gradient,
            "seed": seed,
            "learner": learner,
            "missing": missing,
            "cluster": cluster_names(cluster),
            "weights": weights,
            "cov_type": cov_type,
        }
        check_options(self._options)
        self._stream: Stream | None = None

    @property
    def formula(self) -> str:
        """The formula."""
        return str(self._options["formula"])

    @property
    def nobs(self) -> int:
        """The number of complete rows seen so far."""
        return self._stream.nobs if self._stream else 0

    def partial_fit(self, chunk: pd.DataFrame) -> "OrthoSGD":
        """Learn from more rows. If this raises an error, the model is as it was.

        Parameters
        ----------
        chunk : DataFrame
            Any number of rows, in the stream's order.

        Returns
        -------
        OrthoSGD
            This model.
        """
        self._stream = self._fed(self._stream, chunk)
        return self

    def results(self) -> OrthoResultsWrapper:
        """Give the results of all the rows so far. The model is not changed.

        Returns
        -------
        StreamResults
            A snapshot, which later rows leave alone.

        Raises
        ------
        DataError
            If there are too few rows yet. It says how many more are needed.
        IdentificationError
            If a treatment has so far been constant, or determined by the controls.
        """
        running = conclude(self._method, self._stream)
        assert self._stream is not None
        fit = report.describe(self._method, self._stream, running)
        warn(fit.notes)
        return make_results(fit, kind=StreamResults)

    def fit(self, data: pd.DataFrame | Iterable[pd.DataFrame]) -> OrthoResultsWrapper:
        """Start afresh, learn from all of `data`, and give the results.

        Parameters
        ----------
        data : DataFrame or iterable of DataFrames
            One frame is read in shuffled order. Chunks are read as they come.

        Returns
        -------
        StreamResults
        """
        stream, data = None, as_frame(data)
        if isinstance(data, pd.DataFrame) and len(data):
            check_frame(data)
            stream = self._open(data)
        for chunk in _chunks(data, self._method.seed):
            stream = self._fed(stream, chunk)
        running = conclude(self._method, stream)
        assert stream is not None
        if isinstance(data, pd.DataFrame):  # shuffling hides dependent neighbours
            sums = streams.neighbours_in(self._method, running, data)
            stream = replace(stream, neighbours=sums)
        fit = report.describe(self._method, stream, running)
        self._stream = stream
        warn(fit.notes)
        return make_results(fit, kind=StreamResults)

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write a checkpoint. The file is replaced whole, or not at all.

        Parameters
        ----------
        path : str, path or open file
            The checkpoint holds some of the latest rows, so guard it as the data.
        """
        saved.write(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> "OrthoSGD":
        """Read a checkpoint, to go on exactly where it stopped.

        Parameters
        ----------
        path : str, path or open file
            It is a pickle, so load only files that you trust.

        Returns
        -------
        OrthoSGD
        """
        try:
            if isinstance(path, str | os.PathLike):
                model = pickle.loads(Path(path).read_bytes())
            else:
                model = pickle.load(path)
        except (pickle.UnpicklingError, EOFError, KeyError, IndexError) as error:
            raise OrthoregError(
                f"{path} is not a whole OrthoSGD checkpoint ({error})."
            ) from None
        if not isinstance(model, cls):
            raise OrthoregError(
                f"{path} holds {type(model).__name__}, and not an OrthoSGD checkpoint. "
                "Saved results open with statsmodels.api.load."
            )
        return model

    def __repr__(self) -> str:
        return f"<OrthoSGD {self.formula!r}, {self.nobs:,} rows seen>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return saved.reduce(self)

    def _to_state(self) -> dict[str, Any]:
        scope, read = self._scope, self._stream.plan.variables if self._stream else ()
        # A caller's array that shares a column's name must not end up in checkpoints.
        scope = {k: v for k, v in scope.items() if k not in read or callable(v.value)}
        stream = self._stream and checkpoint.flatten(self._stream)
        return {"options": self._options, "scope": scope, "stream": stream}

    @classmethod
    def _from_state(cls, options: Any, scope: Any, stream: Any) -> "OrthoSGD":
        model = cls.__new__(cls)
        model._options, model._scope = options, scope
        model._stream = stream and checkpoint.rebuild(stream)
        return model

    @property
    def _method(self) -> Method:
        options: dict[str, Any] = _opened(self._options)
        return Method(
            read_loss(options["loss"]),
            read_options(options["cov_type"], None, None, bool(options["cluster"])),
            options["gradient"] == "orthogonal",
            options["learner"],
            options["seed"],
        )

    def _fed(self, stream: Stream | None, chunk: pd.DataFrame) -> Stream | None:
        chunk = as_frame(chunk)
        check_frame(chunk)
        if not len(chunk):
            return stream
        return feed(self._method, stream or self._open(chunk), chunk)

    def _open(self, frame: pd.DataFrame) -> Stream:
        """Tie the formula to the columns of the first chunk, or of the whole data."""
        options, env = _opened(self._options), EvalEnvironment([_opened(self._scope)])
        plan = resolve(
            self.formula,
            frame,
            env,
            clusters=options["cluster"],
            weights=options["weights"],
            missing=options["missing"],
            skip=row_labels(frame),
        )
        plan = plan.with_dates(plan.date_readings(frame))
        return Stream(WarmUp(plan, pd.DataFrame(columns=plan.variables), WARM_UP))


def _opened(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v.value if isinstance(v, Foreign) else v for k, v in values.items()}


def _chunks(data: Any, seed: int) -> Iterator[pd.DataFrame]:
    if isinstance(data, pd.DataFrame):
        order = np.random.default_rng(seed).permutation(len(data))
        for start in range(0, len(data), _PIECE):
            yield data.take(order[start : start + _PIECE])
    elif hasattr(data, "__dask_graph__"):
        raise DataError(
            "Pass a Dask frame as its partitions: "
            "fit(part.compute() for part in data.partitions)."
        )
    elif isinstance(data, str | dict | np.ndarray) or not isinstance(data, Iterable):
        check_frame(data)  # which refuses it, and says why
    else:
        yield from data
