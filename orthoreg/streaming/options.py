"""Check the options and the formula of `OrthoSGD`, before any row is seen."""

import ast
from typing import Any

import numpy as np
import patsy
from patsy import EvalEnvironment

from orthoreg.errors import FormulaError, OrthoregError
from orthoreg.formula.roles import DOTS, parse, parse_python
from orthoreg.formula.rows import check_missing_option
from orthoreg.saved import Foreign

_BATCH_ONLY = "freq_weights panel folds n_rep cov_kwds use_t subset"
_LINEAR_ONLY = "orthoreg.plr does, for a linear model."
# The kinds of standard error, by the number of ways of clustering.
_COV_TYPES = ("HC1", "HC0"), ("cluster", "CR3"), ("cluster",)


def refuse_unknown(unknown: dict[str, Any], batch: str) -> None:
    """Say what to do in place of an option; `batch` names the model in memory."""
    hints = dict.fromkeys(
        _BATCH_ONLY.split(), f"Streams do not support it; {batch} does."
    )
    hints |= {
        "moment": f"Streams do not support it; {_LINEAR_ONLY}",
        "family": 'Use loss="poisson" or loss="logistic".',
        "data": "Pass the data to fit or to partial_fit.",
    }
    for name in unknown:
        hint = hints.get(
            name,
            "Its options are loss, cluster, weights, cov_type, gradient, seed, "
            "learner, missing and eval_env.",
        )
        raise OrthoregError(f"OrthoSGD has no option {name}. {hint}")


def cluster_names(cluster: Any) -> tuple[Any, ...]:
    """Give the column of each way of clustering."""
    if cluster is None:
        return ()
    names = tuple(cluster) if isinstance(cluster, list | tuple) else (cluster,)
    if not (all(map(_is_name, names)) and len(set(names)) == len(names) in (1, 2)):
        raise OrthoregError(
            "A stream's cluster must be the name of a column of its chunks, or a list "
            "of two different names."
        )
    return names


def check_options(options: dict[str, Any]) -> None:
    """Refuse a value that an option cannot take."""
    gradient, seed, cov_type = (options[x] for x in ("gradient", "seed", "cov_type"))
    if not isinstance(gradient, str) or gradient not in ("orthogonal", "plugin"):
        raise OrthoregError(
            f'gradient must be "orthogonal" or "plugin", not {gradient!r}.'
        )
    check_missing_option(options["missing"])
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise OrthoregError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    if not (options["weights"] is None or _is_name(options["weights"])):
        raise OrthoregError(
            "A stream's weights must be the name of a column of its chunks."
        )
    allowed = _COV_TYPES[ways := len(options["cluster"])]
    if cov_type is not None and str(cov_type).lower() not in map(str.lower, allowed):
        given = ("no cluster=", "one way of clustering", "two ways of clustering")[ways]
        text = f"With {given}, a stream's cov_type must be "
        text += f"{' or '.join(map(repr, allowed))}, not {cov_type!r}."
        if str(cov_type).upper() == "HAC":
            text += ' For serial dependence, use blocks of time, as in cluster="month".'
        raise OrthoregError(text)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) or type(value) is int


def scope_of(formula: Any, env: EvalEnvironment, batch: str) -> dict[str, Foreign]:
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
