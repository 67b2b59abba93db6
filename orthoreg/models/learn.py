"""``learn``, which a model's score calls for a conditional mean as for any function.

Fitting a mean takes all the rows, and a score sees one block of them. So the score is
run once for each of its calls. A run stops at the first call that has no fit yet, which
shows the engine that call's target, block by block. The last run gets every answer.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from statsmodels.genmod.families import Family

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.design import Design
from orthoreg.errors import OrthoregError


class _Unfitted(Exception):
    """Stops a run, with the nuisance that it asked for, its target and its weight."""


class Learn:
    """Gives out-of-fold predictions for one block of rows.

    A score must make the same calls for every block, an empty one included.
    """

    def __init__(self, rows: Design, fitted: int | None = None) -> None:
        self._rows, self._fitted, self._calls = rows, fitted, 0

    def __call__(
        self,
        target: Floats,
        name: str,
        *,
        role: str = "outcome",
        family: Family | None = None,
        weight: Floats | None = None,
    ) -> Floats:
        """Give E[target | controls], by the user's learner for this `role`.

        `name` is for the summary. Rows whose `weight` is zero are not trained on.
        """
        if role not in ("outcome", "treatment", "instrument"):
            raise OrthoregError(f"{role!r} is no role of a learner.")
        nuisance = Nuisance(f"mean {self._calls}", (name,), (role,), family=family)
        return self._answer(nuisance, target, weight)[:, 0]

    def variables(self, targets: Floats) -> Floats:
        """Give the means of the outcome, treatments and instruments, fitted jointly."""
        return self._answer(Nuisance.variables(self._rows.names), targets, None)

    def _answer(self, nuisance: Nuisance, target: Floats, weight: Any) -> Floats:
        if self._calls == self._fitted:
            raise _Unfitted(nuisance, target, weight)
        self._calls += 1
        if not self._rows.nobs:
            return np.empty((0, len(nuisance.names)))
        return self._rows.columns[nuisance.key]


def learn_all(score: Callable[[Design, Learn], Any], fit: CrossFit) -> CrossFit:
    """Fit every mean that `score` asks for, in the order of its calls."""
    empty, fitted = fit.data.template, 0
    while call := _next_call(score, fitted, empty):
        nuisance, target, weight = call
        if target is not empty.targets:  # whose Gram matrices the checks have made
            nuisance = replace(nuisance, target=partial(_argument, score, fitted, 1))
        if weight is not None:
            nuisance = replace(nuisance, weight=partial(_argument, score, fitted, 2))
        fit, fitted = fit.learn(nuisance), fitted + 1
    return fit


def _next_call(score: Callable[..., Any], fitted: int, rows: Design) -> tuple[Any, ...]:
    try:
        score(rows, Learn(rows, fitted))
    except _Unfitted as call:
        return call.args
    return ()


def _argument(score: Callable[..., Any], fitted: int, at: int, rows: Design) -> Floats:
    return _next_call(score, fitted, rows)[at]
