"""OrthoSGD: the options, the current state, and checkpoints."""

import ast
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import patsy
from patsy import EvalEnvironment

from orthoreg import saved
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula.build import resolve, row_labels
from orthoreg.formula.columns import CleanFrame, as_frame, check_frame, read_columns
from orthoreg.formula.roles import DOTS, parse, parse_python
from orthoreg.formula.rows import check_missing_option, frequencies
from orthoreg.inference.covariance import read_options
from orthoreg.learners.families import read_loss
from orthoreg.notes import warn
from orthoreg.results import OrthoResultsWrapper, make_results
from orthoreg.saved import Foreign
from orthoreg.streaming import checkpoint, report
from orthoreg.streaming import learner as learners
from orthoreg.streaming import stream as streams
from orthoreg.streaming.engine import Method
from orthoreg.streaming.results import StreamResults
from orthoreg.streaming.stream import WARM_UP, Stream, batch_model, conclude, feed
from orthoreg.streaming.warmup import WarmUp

_BATCH_ONLY = "panel folds n_rep cov_kwds use_t subset"
_PIECE = 65_536  # rows of a shuffled frame that are copied at once
# The kinds of standard error, by the number of ways of clustering.
_COV_TYPES = ("HC1", "HC0"), ("cluster", "CR3"), ("cluster",)
_LINEAR_ONLY = "orthoreg.plr does, for a linear model."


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
    freq_weights : str, optional
        The column that says how many times each row occurs. A chunk's rows are repeated
        and shuffled, so the time grows with the counts, and the cuts between chunks
        decide the order.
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
        freq_weights: Any = None,
        cov_type: str | None = None,
        gradient: str = "orthogonal",
        seed: int = 0,
        learner: Any = None,
        missing: str | None = None,
        eval_env: int | EvalEnvironment = 0,
        **unknown: Any,
    ) -> None:
        resolved = read_loss(loss)
        _refuse_unknown(unknown, batch_model(resolved))
        _check_options(gradient, seed, missing, eval_env)
        if learner is not None:
            learners.check(learner, resolved, weighted=weights is not None)
            learner = Foreign(deepcopy(learner), "learner")
        env = EvalEnvironment.capture(eval_env, reference=1)
        scope = _scope(formula, env, batch_model(resolved))
        self._options = {
            "formula": formula,
            "loss": loss if isinstance(loss, str) else Foreign(loss, "loss"),
            "gradient": gradient,
            "seed": int(seed),
            "learner": learner,
            "missing": missing,
            "cluster": _cluster_names(cluster),
            "weights": _weights_name(weights, "weights"),
            "freq_weights": _weights_name(freq_weights, "freq_weights"),
            "cov_type": cov_type,
        }
        _check_cov_type(cov_type, len(_cluster_names(cluster)))
        self._scope = scope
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
        if isinstance(data, pd.DataFrame) and self._options["freq_weights"] is not None:
            data = [data]  # which is shuffled as its rows are repeated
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
        method, stream = self._method, stream or self._open(chunk)
        if (counts := self._options["freq_weights"]) is None:
            return feed(method, stream, chunk)
        rng = np.random.default_rng([method.seed, stream.nobs, 2])
        for piece in _repeated(chunk, counts, rng):
            stream = feed(method, stream, piece)
        return stream

    def _open(self, frame: pd.DataFrame) -> Stream:
        """Tie the formula to the columns of the first chunk, or of the whole data."""
        options, env = _opened(self._options), EvalEnvironment([_opened(self._scope)])
        plan = resolve(
            self.formula,
            frame,
            env,
            clusters=options["cluster"],
            weights=options["weights"],
            freq_weights=options["freq_weights"],
            missing=options["missing"],
            skip=row_labels(frame),
        )
        plan = plan.with_dates(plan.date_readings(frame))
        return Stream(WarmUp(plan, pd.DataFrame(columns=plan.variables), WARM_UP))


def _opened(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v.value if isinstance(v, Foreign) else v for k, v in values.items()}


def _refuse_unknown(unknown: dict[str, Any], batch: str) -> None:
    hints = dict.fromkeys(
        _BATCH_ONLY.split(), f"Streams do not support it; {batch} does."
    )
    hints |= {
        "moment": f"Streams do not support it; {_LINEAR_ONLY}",
        "family": 'Use loss="poisson" or loss="logistic".',
        "data": "Pass the data to fit or to partial_fit.",
    }
    others = (
        "loss, cluster, weights, freq_weights, cov_type, gradient, seed, learner, "
        "missing and eval_env"
    )
    for name in unknown:
        hint = hints.get(name, f"Its options are {others}.")
        raise OrthoregError(f"OrthoSGD has no option {name}. {hint}")


def _cluster_names(cluster: Any) -> tuple[Any, ...]:
    if cluster is None:
        return ()
    names = tuple(cluster) if isinstance(cluster, list | tuple) else (cluster,)
    if not (all(map(_is_name, names)) and len(set(names)) == len(names) in (1, 2)):
        raise OrthoregError(
            "A stream's cluster must be the name of a column of its chunks, or a list "
            "of two different names."
        )
    return names


def _weights_name(weights: Any, option: str) -> Any:
    if not (weights is None or _is_name(weights)):
        raise OrthoregError(
            f"A stream's {option} must be the name of a column of its chunks."
        )
    return weights


def _check_cov_type(cov_type: Any, ways: int) -> None:
    allowed = _COV_TYPES[ways]
    if cov_type is not None and str(cov_type).lower() not in map(str.lower, allowed):
        given = ("no cluster=", "one way of clustering", "two ways of clustering")[ways]
        hint = ' For dependence over time, use blocks of time, as in cluster="month".'
        raise OrthoregError(
            f"With {given}, a stream's cov_type must be "
            f"{' or '.join(map(repr, allowed))}, not {cov_type!r}."
            + (hint if str(cov_type).upper() == "HAC" else "")
        )


def _is_name(value: Any) -> bool:
    return isinstance(value, str) or type(value) is int


def _check_options(gradient: Any, seed: Any, missing: Any, eval_env: Any) -> None:
    if not isinstance(gradient, str) or gradient not in ("orthogonal", "plugin"):
        raise OrthoregError(
            f'gradient must be "orthogonal" or "plugin", not {gradient!r}.'
        )
    check_missing_option(missing)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise OrthoregError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    if not isinstance(eval_env, int | EvalEnvironment):
        raise OrthoregError("eval_env must be a depth or a patsy.EvalEnvironment.")


def _scope(formula: Any, env: EvalEnvironment, batch: str) -> dict[str, Foreign]:
    """Check the formula, and capture the caller's names that its code mentions."""
    if not isinstance(formula, str):
        raise FormulaError(f"The formula must be text, not {type(formula).__name__}.")
    roles, mentioned = parse(formula)
    if roles.instruments:
        raise FormulaError(f"Streams do not support instrument(); {_LINEAR_ONLY}")
    if roles.absorbed:
        raise FormulaError(
            "Streams do not support absorb(). Put the categories among the controls, "
            f"as in nuisance(C(store)), or use {batch}."
        )
    codes = [code for code in mentioned if code != DOTS and not code.isidentifier()]
    nodes = [node for code in codes for node in ast.walk(parse_python(code))]
    names = sorted({node.id for node in nodes if isinstance(node, ast.Name)})
    scope = env.namespace
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    if "lag" in called and not callable(scope.get("lag")):
        raise FormulaError(
            "Streams do not support lag(). Compute the lag as a column first, or use "
            f"{batch} with panel=."
        )
    # patsy's own transforms are found by name, and copies of them would not be.
    names = [n for n in names if n in scope and scope[n] is not vars(patsy).get(n, env)]
    return {name: Foreign(scope[name], name) for name in names}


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


def _repeated(
    chunk: pd.DataFrame, name: Any, rng: np.random.Generator
) -> Iterator[pd.DataFrame]:
    """Repeat each row as often as the column `name` says, in random order."""
    table = CleanFrame(read_columns(chunk, [name]), chunk.index)
    counts, chunk = frequencies(table, name), chunk.copy(deep=False)
    # A row whose count is zero or missing goes on once, to be counted as it is dropped.
    chunk[name] = np.where(table.any_gaps([name]), np.nan, counts.clip(max=1))
    left = counts.clip(1).astype(np.int64)
    for pieces in range(1 + left.sum() // max(_PIECE, len(left)), 0, -1):
        taken = rng.binomial(left, 1 / pieces)
        left -= taken
        yield chunk.take(rng.permutation(np.arange(len(left)).repeat(taken)))
