"""From the residuals of every repeat to the estimate that is reported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.inference.conditions import Estimate
from orthoreg.inference.covariance import with_unknown
from orthoreg.inference.gmm import finish, roughness, solve
from orthoreg.inference.sample import Sample
from orthoreg.inference.strength import check_errors, is_exact
from orthoreg.models.plr import choice
from orthoreg.models.plr.assumption_checks import Checks
from orthoreg.models.plr.comparison import Candidate, compare
from orthoreg.models.plr.custom import Custom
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
    alternative: str | None  # the valid higher-order moment to show beside it, if any
    dependence: pd.DataFrame  # statistic, pvalue, effect_size; may have no rows


def estimate(plan: Plan, samples: Sequence[Sample], misfit: bool = False) -> Solution:
    """Solve the plan's moments on each repeat, and choose or check one.

    `misfit` says that some first stage predicts worse than the mean.
    """
    firsts = [solve(First(), sample) for sample in samples]
    required = None if plan.moment is None else plan.moment.name
    candidates = compare(plan.compared, samples, firsts, required)
    checks = Checks(plan, samples, firsts, candidates, misfit)
    if required:
        name, notes, alternative = choice.review(plan, required, checks)
    elif is_exact(firsts[0]):  # the checks would test rounding error
        name, notes, alternative = choice.Choice("first", [])
    else:
        name, notes, alternative = choice.choose(plan, checks)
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
    # One cluster that decides first order decides every moment.
    checked = replace(solved, leverage=firsts[repeat].leverage)
    cov, warnings = check_errors(samples[repeat], checked, used.cov)
    unknown = np.isnan(np.diag(cov))
    rows = [replace(c, cov=with_unknown(c.cov, unknown)) for c in candidates.values()]
    test, treatments = checks.dependence, checks.names.treatments
    dependence = pd.DataFrame(
        {
            c: getattr(test, c, np.empty(0))
            for c in ("statistic", "pvalue", "effect_size")
        },
        pd.Index(treatments if test else [], name="treatment"),
    )
    return Solution(
        name,
        used.params,
        cov,
        repeat,
        solved,
        firsts[repeat],
        rows[0].params,
        rows[0].cov,
        (*notes, *warnings, *_assumptions(plan, name, checks)),
        _comparison(rows, treatments),
        alternative,
        dependence,
    )


def _assumptions(plan: Plan, name: str, checks: Checks) -> list[Note]:
    """Say what a two-valued treatment's effect means, and what no fit can check."""
    texts = [
        f"The standard errors take the moment {moment.name} to be orthogonal to errors "
        "in the first stage. orthoreg.moments.orthogonality_order() measures that."
        for moment in plan.members
        if isinstance(moment, Custom)
    ]
    discrete = np.array(checks.names.discrete, dtype=bool)
    if name == "first" and discrete.any() and not checks.names.instruments:
        texts.append(
            f"The first-order moment is used, and {checks.named(discrete)} takes two "
            "values. So the estimate is the mean effect weighted by m(1 - m), where m "
            "is the chance of treatment given the controls. For the average effect, "
            "use orthoreg.irm."
        )
    return [Note(text) for text in texts]


def _comparison(rows: list[Candidate], treatments: tuple[str, ...]) -> pd.DataFrame:
    k = len(treatments)
    index: pd.Index = pd.Index([row.name for row in rows], name="moment")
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
