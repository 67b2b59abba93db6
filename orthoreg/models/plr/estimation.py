"""From the residuals of every repeat to the estimate that is reported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.inference.conditions import Estimate
from orthoreg.inference.covariance import with_unknown
from orthoreg.inference.gmm import aggregate, finish, roughness, solve
from orthoreg.inference.sample import Sample
from orthoreg.inference.strength import check_errors
from orthoreg.models.plr import choice
from orthoreg.models.plr.checks import collect
from orthoreg.models.plr.comparison import Candidate, compare
from orthoreg.models.plr.custom import Custom, caveat
from orthoreg.models.plr.dependence import Dependence
from orthoreg.models.plr.first import First
from orthoreg.models.plr.plan import Plan, resolve
from orthoreg.notes import Note

__all__ = ["Plan", "Solution", "estimate", "resolve"]


@dataclass(frozen=True)
class Solution:
    """The reported estimate, and the evidence for its moment."""

    name: str
    params: Floats
    cov: Floats
    repeat: int  # the one nearest the median
    estimate: Estimate  # of that repeat
    first: Estimate  # first order on that repeat
    first_params: Floats  # first order over all repeats
    first_cov: Floats
    notes: tuple[Note, ...]
    # First order's own Hausman p-value is 1: it does not differ from itself.
    comparison: pd.DataFrame
    alternative: str | None  # the best identified higher-order moment in it
    dependence: pd.DataFrame  # statistic, pvalue, effect_size; may have no rows


def estimate(plan: Plan, samples: Sequence[Sample], misfit: bool = False) -> Solution:
    """Solve the plan's moments on each repeat, and choose or check one.

    `misfit` says that some first stage predicts worse than the mean.
    """
    firsts = [solve(First(), sample) for sample in samples]
    first_params, first_cov = aggregate(
        [first.params for first in firsts], [first.cov for first in firsts]
    )
    one = np.ones(len(first_params))
    base = Candidate("first", (), first_params, first_cov, 1.0, one, 0 * one, one, 0.0)
    required = None if plan.moment is None else plan.moment.name
    candidates = {"first": base, **compare(plan.compared, samples, firsts, required)}
    evidence = collect(plan, samples, firsts, candidates)
    name, notes = choice.decide(plan, evidence, misfit)
    used = candidates[name]

    each = [t.root.params for t in used.trials] or [first.params for first in firsts]
    scale = np.where(used.std_err > 0, used.std_err, 1.0)
    distance = (((np.array(each) - used.params) / scale) ** 2).sum(axis=1)
    # Two repeats are equally near their median, and rounding must not choose.
    repeat = int(np.argmax(distance <= distance.min() * (1 + 1e-6)))
    solved = firsts[repeat]
    if used.trials:
        trial = used.trials[repeat]
        solved = finish(trial.root, samples[repeat], trial.cov)
        notes += roughness(trial.root, samples[repeat], used.std_err)
    notes += tuple(caveat(m) for m in plan.members if isinstance(m, Custom))
    treatments = samples[0].names.treatments
    first_cov, warnings = check_errors(
        samples[repeat], replace(solved, leverage=firsts[repeat].leverage), first_cov
    )
    unknown = np.isnan(np.diag(first_cov))
    candidates = {
        key: replace(c, cov=with_unknown(c.cov, unknown))
        for key, c in candidates.items()
    }
    return Solution(
        name,
        used.params,
        candidates[name].cov,
        repeat,
        solved,
        firsts[repeat],
        first_params,
        first_cov,
        notes + warnings,
        _comparison(candidates, treatments),
        choice.alternative(plan, evidence, name),
        _dependence_table(evidence.dependence, treatments),
    )


def _comparison(
    candidates: dict[str, Candidate], treatments: tuple[str, ...]
) -> pd.DataFrame:
    rows, k = list(candidates.values()), len(treatments)
    index: pd.Index = pd.Index(list(candidates), name="moment")
    if k > 1:
        index = pd.MultiIndex.from_product(
            [index, treatments], names=["moment", "parameter"]
        )
    std_err = np.array([row.std_err for row in rows])
    ratio = np.divide(std_err, std_err[0], np.ones_like(std_err), where=std_err[0] > 0)
    columns = {
        "coef": np.concatenate([row.params for row in rows]),
        "std_err": std_err.ravel(),
        "se_ratio": ratio.ravel(),
        "hausman_pvalue": np.concatenate([row.hausman_each for row in rows]),
        "identified": np.repeat([row.identified for row in rows], k),
    }
    return pd.DataFrame(columns, index=index)


def _dependence_table(
    test: Dependence | None, treatments: tuple[str, ...]
) -> pd.DataFrame:
    values = np.empty((0, 3))
    if test is not None:
        values = np.column_stack([test.statistic, test.pvalue, test.effect_size])
    index = pd.Index(treatments[: len(values)], name="treatment")
    return pd.DataFrame(values, index, ["statistic", "pvalue", "effect_size"])
