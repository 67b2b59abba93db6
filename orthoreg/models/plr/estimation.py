"""From every repeat's residuals to the estimate, with the choice of its moment."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from orthoreg._typing import Floats
from orthoreg.inference.covariance import with_unknown
from orthoreg.inference.gmm import finish, roughness, solve
from orthoreg.inference.intervals import MAX_ROBUST_EFFECTS
from orthoreg.inference.repeats import median, nearest_repeat
from orthoreg.inference.sample import Sample
from orthoreg.inference.strength import check_errors, check_kernel, is_exact
from orthoreg.models.estimand import Solution
from orthoreg.models.plr import known
from orthoreg.models.plr.assumption_checks import CLEAR, Checks
from orthoreg.models.plr.comparison import STRONG, MomentEstimate, compare
from orthoreg.models.plr.diagnostics import EstimatedBias
from orthoreg.models.plr.moments import First, HigherOrder
from orthoreg.models.plr.plan import Custom, Plan
from orthoreg.notes import Note, amount
from orthoreg.results.sections import Section, moments

# The share that switching may add to the mean squared error when first order is right.
_MAX_ADDED_ERROR = 0.12
_DISAGREE = 0.01  # the level at which a Hausman test is worth a warning
_FIRST = "The first-order moment is used"
_BETTER_FIT = "richer controls or another learner (see compare_learners)"
_BY_GROUP = f"{_BETTER_FIT}; for noise that differs by group, moment=Stein(by=...)"
_BEND = f"a transform or a square of the treatment, {_BETTER_FIT}"


def estimate(plan: Plan, samples: Sequence[Sample], misfit: bool = False) -> Solution:
    """Solve the plan's moments on each repeat, and choose or check one.

    `misfit` says that some first stage predicts worse than the mean.
    """
    firsts = [solve(First(), sample) for sample in samples]
    required = None if plan.moment is None else plan.moment.name
    candidates = compare(plan.compared, samples, firsts, required)
    checks = Checks(plan, samples, firsts, candidates, misfit)
    if required and required != "first":
        name, notes, alternative = review(plan, required, checks)
    elif is_exact(firsts[0]):  # the checks would test rounding error
        name, notes, alternative = Choice("first", [])
    elif required:
        name, notes, alternative = cross_check(checks)
    else:
        name, notes, alternative = choose(plan, checks)
    used = candidates[name]

    each = [t.root.params for t in used.trials] or [first.params for first in firsts]
    repeat = nearest_repeat(np.array(each), used.params, used.cov.diagonal())
    solved = firsts[repeat]
    if used.trials:
        trial = used.trials[repeat]
        solved = finish(trial.root, samples[repeat], trial.cov)
        notes += check_kernel(samples[repeat], solved)
        notes += roughness(trial.root, samples[repeat], used.std_err)
    # One cluster that decides first order decides every moment.
    effects, warnings = check_errors(
        samples[repeat], firsts[repeat], used.params, used.cov
    )
    unknown = np.isnan(effects.std_err)
    rows = [replace(c, cov=with_unknown(c.cov, unknown)) for c in candidates.values()]
    test, treatments = checks.dependence, checks.names.treatments
    dependence = pd.DataFrame(
        {
            c: getattr(test, c, np.empty(0))
            for c in ("statistic", "pvalue", "effect_size")
        },
        pd.Index(treatments if test else [], name="treatment"),
    )
    sections = {
        # First order's own Hausman p-value is 1: it does not differ from itself.
        "moments": moments(_comparison(rows, treatments), name, alternative),
        "dependence": Section(dependence),
    }
    notes = [*notes, *warnings, *_assumptions(plan)]
    first = replace(effects, params=rows[0].params, cov=rows[0].cov)
    return Solution(
        name, effects, np.array(each), repeat, solved, tuple(notes), sections, first
    )


def _assumptions(plan: Plan) -> list[Note]:
    """Say what no fit can check of a user's own moment."""
    return [
        Note(
            f"The standard errors take the moment {moment.name} to be orthogonal to "
            "errors in the first stage. orthoreg.moments.orthogonality_order() "
            "measures that."
        )
        for moment in plan.members
        if isinstance(moment, Custom)
    ]


def _comparison(
    rows: list[MomentEstimate], treatments: tuple[str, ...]
) -> pd.DataFrame:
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


class Choice(NamedTuple):
    """The moment to report, why, and the one to show beside first order."""

    name: str
    notes: list[Note]
    alternative: str | None = None


def cross_check(checks: Checks) -> Choice:
    """Look for bias in first order: in the residuals, and against Stein's moment."""
    stein = checks.candidates.get("stein")
    applies = stein is not None and not (
        any(checks.names.discrete)
        or checks.poor_first_stage()
        or checks.dependent_noise()
        or checks.short_panel()
    )
    # Many controls get the slower search only if Stein's moment cannot clear them.
    if applies and not (checks.few_controls or _disagreeing(checks)):
        warnings = _underfitted(checks.biases.first, checks, 4.0)
    else:
        warnings = _underfitted(checks.flexible_biases.first, checks)
    if not (applies and stein and stein.identified) or checks.small_sample():
        return Choice("first", warnings)
    if stein.hausman >= 0.05:
        return Choice("first", warnings, "stein")
    text = (
        f"The stein moment differs from first order ({_versus(stein, checks)}). Either "
        "the first stage biases first order, or the response is curved or varies, and "
        "first order is then the average slope that least squares estimates. To tell "
        f"which, try {_BEND}."
    )
    return Choice("first", [*warnings, Note(text)], "stein")


def choose(plan: Plan, checks: Checks) -> Choice:
    """Apply the automatic rule, whose steps docs/methods.md lists."""
    first, stein = checks.first, checks.candidates.get("stein")
    if plan.inapplicable_reason:
        return _keep_first(plan.inapplicable_reason, checks, None)
    if any(checks.names.discrete):
        # Here the moments differ whenever effects vary, so their gap proves nothing.
        return Choice("first", _underfitted(checks.flexible_biases.first, checks))
    if reason := checks.poor_first_stage():
        return _keep_first(reason, checks, None)
    if reason := checks.dependent_noise():
        # The noise of a spline's columns always does, and their gaps prove nothing.
        return _keep_first(
            reason, checks, _BY_GROUP if len(first.params) == 1 else None
        )
    if reason := checks.short_panel():
        return _keep_first(reason, checks)
    if stein is None or not stein.identified:
        return _too_gaussian(stein, checks)
    if reason := checks.small_sample():
        return _keep_first(reason, checks)
    choice = _pretest(stein, checks)
    # The slower checks are for a gap that would change the answer.
    if stein.hausman < 0.05 or (choice.name == "stein" and _matters(stein, first)):
        if reason := checks.visible_bias(stein, checks.flexible_biases.higher):
            return _keep_first(reason, checks, _BY_GROUP)
        if reason := checks.curved_response():
            return _keep_first(reason, checks, _BEND)
        if choice.name == "stein":
            choice.notes.extend(_bias_remains(stein, checks))
    return choice


def _pretest_level(stein: MomentEstimate, first: MomentEstimate) -> float:
    """Give the Hausman test's level at which switching adds `_MAX_ADDED_ERROR`.

    If the gap's variance is g times first order's, switching when the statistic
    exceeds c adds g·P(χ²(k + 2) > c) to the mean squared error. So a precise moment
    needs little evidence, or none, and a noisy one needs much.
    """
    k, base = len(first.params), np.diag(first.cov)
    share = _MAX_ADDED_ERROR / max((stein.gap_variance / base).max(), _MAX_ADDED_ERROR)
    return max(CLEAR, special.chdtrc(k, special.chdtri(k + 2, share)))


def _pretest(stein: MomentEstimate, checks: Checks) -> Choice:
    """Choose between first order and a valid Stein moment, by a Hausman pretest."""
    first, test = checks.first, checks.dependence
    level, caveat = _pretest_level(stein, first), ""
    if test is not None and (hit := test.pvalue < CLEAR).any():
        level = min(level, 0.05)  # a rejected assumption is taken on only for a gain
        caveat = (
            " The residual's shape does vary with them, by about "
            f"{test.effect_size[hit].max():.0%}, as first-stage error can make it."
        )

    def use_stein(reason: str) -> Choice:
        text = (
            f"The stein moment is used: {reason}. It assumes one constant slope, and "
            f"noise that is independent of the controls.{caveat}"
        )
        return Choice("stein", [Note(text)], "stein")

    if stein.hausman <= level and stein.hausman < 0.05:
        return use_stein(
            "it differs from first order, which points to first-stage bias"
        )
    if stein.hausman <= level:
        return use_stein("it is close to first order and guards against its bias")
    # Where the Hausman test has little power, the bias may show directly.
    weak = (stein.gap_variance > np.diag(first.cov)).any() or checks.few_controls
    bias = (checks.flexible_biases if weak else checks.biases).first
    worth = np.maximum(first.std_err, np.sqrt(stein.gap_variance) / 2)
    if bias is not None and (hit := bias.exceeds(3.0, worth)).any():
        return use_stein(
            "the controls still predict the residuals, which biases first order by "
            f"about {amount(abs(bias.size[hit][0]), 2)} or more"
        )
    if stein.hausman < _DISAGREE and _matters(stein, first):
        text = (
            f"{_FIRST}, but the stein moment differs from it ({_versus(stein, checks)})"
            f', so the first stage may bias it. Try {_BETTER_FIT}, or moment="stein".'
        )
        return Choice("first", [Note(text, warning=True)], "stein")
    text = (
        f"{_FIRST}: the stein moment, which is more robust, shows no clear bias in it."
    )
    return Choice("first", [Note(text), *_underfitted(bias, checks)], "stein")


def _keep_first(
    reason: str, checks: Checks, remedy: str | None = _BETTER_FIT
) -> Choice:
    """Keep first order; given a `remedy`, warn if a higher order disagrees with it."""
    if remedy is None or (other := _disagreeing(checks)) is None:
        warnings = _underfitted(checks.flexible_biases.first, checks)
        return Choice("first", [Note(f"{_FIRST}: {reason}."), *warnings])
    text = (
        f"{_FIRST}: {reason}. But the {other.name} moment disagrees with first order "
        f"({_versus(other, checks)}), so the first stage may bias it, or the effect "
        f"may not be one constant slope. Try {remedy}."
    )
    return Choice("first", [Note(text, warning=True)], other.name)


def _too_gaussian(stein: MomentEstimate | None, checks: Checks) -> Choice:
    weak = checks.first.strength > 0 if stein is None else stein.strength < stein.needed
    reason = (
        f"the noise in {checks.named(weak)} is not far enough from Gaussian for a "
        "higher-order check on its bias"
    )
    others = any(c.trials and c.identified for c in checks.candidates.values())
    if others or checks.few_controls or _disagreeing(checks):
        return _keep_first(reason, checks)
    warnings = _underfitted(checks.biases.first, checks, 4.0)
    return Choice("first", [Note(f"{_FIRST}: {reason}."), *warnings])


def _disagreeing(checks: Checks) -> MomentEstimate | None:
    """Find an identified higher-order moment that is far from first order."""
    for name in ("stein", "skewness", "kurtosis"):
        other = checks.candidates.get(name)
        if other is None or not _matters(other, checks.first):
            continue
        # With few clusters, Stein can be too weak to use and yet refute first order.
        usable = other.identified or (
            name == "stein" and other.strength.min() >= STRONG
        )
        level = _DISAGREE if name == "stein" and other.identified else CLEAR
        if usable and other.hausman < level:
            return other
    return None


def _underfitted(
    bias: EstimatedBias | None, checks: Checks, z: float = 3
) -> list[Note]:
    return bias_warning(bias, checks.names.treatments, checks.first.std_err, z)


def bias_warning(
    bias: EstimatedBias | None, names: Sequence[str], std_err: Floats, z: float
) -> list[Note]:
    """Warn if what the first stage left out visibly biases first order."""
    if bias is None or not (hit := bias.exceeds(z, z / 2 * std_err)).any():
        return []
    j = int(np.argmax(hit))
    text = (
        "The controls still predict the residuals, which biases the effect of "
        f"{names[j]} by about {amount(bias.size[j], 2)} or more, "
        f"beside a standard error of {amount(std_err[j], 2)}. Try {_BETTER_FIT}."
    )
    return [Note(text, warning=True, kind="underfitted")]


def _bias_remains(stein: MomentEstimate, checks: Checks) -> list[Note]:
    """Warn if the first stage misses too much even for the Stein moment."""
    bias, left = checks.flexible_biases.first, checks.flexible_biases.remaining
    if bias is None or left is None:
        return []
    hit = bias.exceeds(3.0, stein.std_err) & (np.abs(left) > stein.std_err)
    return [
        Note(
            "The first stage has missed more than the stein moment can repair. A bias "
            f"of about {amount(left[j], 2)} may remain in the effect of "
            f"{checks.names.treatments[j]}, beside a standard error of "
            f"{amount(stein.std_err[j], 2)}. Try {_BETTER_FIT}.",
            warning=True,
        )
        for j in np.flatnonzero(hit)[:1]
    ]


def review(plan: Plan, name: str, checks: Checks) -> Choice:
    """Check a moment other than the first, which the user chose."""
    used = checks.candidates[name]
    invalid = checks.poor_first_stage() or checks.dependent_noise()
    texts = _weakness(plan, used, checks)
    higher = [member for member in plan.members if isinstance(member, HigherOrder)]
    # Moments that are given per row let the noise depend on the controls.
    if all(member.noise_moments and member.requests() for member in higher):
        invalid = checks.poor_first_stage()
    else:
        invalid = invalid or checks.visible_bias(used, checks.biases.higher)
    if higher and invalid:
        texts.append(
            f'The {name} estimate may be biased: {invalid}. Try moment="first", '
            f"{_BY_GROUP}."
        )
    for member in higher:
        texts += _wrong_known_moment(checks.candidates.get(member.name), checks)
    if df := used.trials[0].root.j_df:
        statistic = median([trial.root.j_statistic for trial in used.trials])
        if (pvalue := special.chdtrc(df, statistic)) < _DISAGREE:
            texts.append(
                f"The equations of {name} contradict each other (J = {statistic:.1f}, "
                f"{_p_text(pvalue)}), so at least one is biased. See compare_moments()."
            )
    notes = [Note(text, warning=True) for text in texts]
    if higher and not notes and used.hausman < _DISAGREE:
        text = (
            f"The {name} estimate differs from first order. That is first-stage bias "
            "which it removes, if the effect is one constant slope. If the response is "
            "curved or varies, the two average its slopes differently."
        )
        notes.append(Note(text))
    return Choice(name, notes, name)


def _weakness(plan: Plan, used: MomentEstimate, checks: Checks) -> list[str]:
    """Warn of a weak moment, or of a combination whose higher orders are all weak."""
    higher = [checks.candidates.get(m.name) for m in plan.members if m.higher_order]
    weak = used
    if higher and not any(c is not None and c.identified for c in higher):
        weak = next((c for c in higher if c is not None), used)
    if weak.identified:
        return []
    which = checks.named(weak.strength < weak.needed)
    cause = f"its equations barely move with the effect of {which}"
    if higher:
        cause = f"to this moment, the noise in {which} looks too close to Gaussian"
    linear = used.trials[0].root.conditions.linear() is not None
    robust = " or robust_conf_int()" * (
        linear and len(used.params) <= MAX_ROBUST_EFFECTS
    )
    return [
        f"The {weak.name} moment is not identified, or only weakly: {cause} (strength "
        f"{weak.strength.min():.1f}, where {weak.needed:.0f} is needed). The estimate "
        f'and its standard error are unreliable. Use moment="first"{robust}.'
    ]


def _wrong_known_moment(moment: MomentEstimate | None, checks: Checks) -> list[str]:
    """Warn of a given even moment above the residual's, which error only raises."""
    conditions = moment and moment.trials[0].root.conditions
    if not isinstance(conditions, known.KnownConditions):
        return []
    given, found, std_err = known.even_moment(conditions, checks.samples[0])
    return [
        f"noise_moments[{conditions.r // 2 * 2}] is {amount(given[j], 3)} on average, "
        f"but the residual of {checks.names.treatments[j]} has only "
        f"{amount(found[j], 3)}. Check its units, or leave noise_moments out."
        for j in np.flatnonzero(given - found > np.maximum(4 * std_err, 0.1 * given))
    ]


def _matters(other: MomentEstimate, first: MomentEstimate) -> bool:
    return bool((np.abs(other.params - first.params) > first.std_err).any())


def _versus(other: MomentEstimate, checks: Checks) -> str:
    """Quote the two estimates of the effect on which they differ most."""
    names, j = checks.names.treatments, int(np.argmin(other.hausman_each))
    label = f"for {names[j]}, " if len(names) > 1 else ""
    own, base = amount(other.params[j]), amount(checks.first.params[j])
    return f"{label}{own} against {base}, Hausman {_p_text(other.hausman)}"


def _p_text(pvalue: float) -> str:
    return "p < 0.001" if pvalue < 0.001 else f"p = {pvalue:.2g}"
