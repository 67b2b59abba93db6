"""The automatic choice of a moment, and the checks on one that was asked for."""

import numpy as np
from scipy import special

from orthoreg.inference.conditions import Moment
from orthoreg.inference.gmm import median
from orthoreg.inference.strength import is_exact
from orthoreg.models.plr import doubts, known
from orthoreg.models.plr.checks import Evidence
from orthoreg.models.plr.comparison import STRONG, Candidate
from orthoreg.models.plr.doubts import CLEAR, named, number, p_text
from orthoreg.models.plr.higher import HigherOrder
from orthoreg.models.plr.plan import Plan
from orthoreg.models.plr.probe import Leak
from orthoreg.notes import Note

# What switching may add to the mean squared error when first order is right.
_BUDGET = 0.12
_DISAGREE = 0.01  # the level at which a Hausman test is worth a warning
_FIRST = "The first-order moment is used"
_BETTER_FIT = 'learner="stack" or richer controls'
_BY_GROUP = f"{_BETTER_FIT}; for noise that differs by group, try moment=Stein(by=...)"
_BEND = f"a transform or a square of the treatment, {_BETTER_FIT}"
_MISFIT = (
    "a first stage predicts worse than the mean, and higher-order moments need its "
    "errors to be small"
)

Choice = tuple[str, tuple[Note, ...]]


def decide(plan: Plan, evidence: Evidence, misfit: bool) -> Choice:
    """Name the moment to report, and say why."""
    if plan.moment is not None:
        review = _review(plan, plan.moment, evidence)
        if misfit and any(member.higher_order for member in plan.members):
            text = (
                f"The {plan.moment.name} estimate may be biased: {_MISFIT}. "
                'Use moment="first".'
            )
            review.append(Note(text, warning=True))
        return plan.moment.name, tuple(review)
    if plan.obstacle:
        warnings = _underfitted(evidence.flexible.first, evidence)
        return "first", (Note(f"{_FIRST}: {plan.obstacle}."), *warnings)
    first, stein = evidence.candidates["first"], evidence.candidates.get("stein")
    if is_exact(evidence.firsts[0]):
        return "first", ()
    if doubt := doubts.discrete(evidence):
        # Here the moments differ whenever effects vary, so their gap proves nothing.
        warnings = _underfitted(evidence.flexible.first, evidence)
        return "first", (Note(f"{_FIRST}: {doubt}."), *warnings)
    if misfit:
        warnings = _underfitted(evidence.flexible.first, evidence)
        return "first", (Note(f"{_FIRST}: {_MISFIT}."), *warnings)
    if doubt := doubts.dependent(evidence):
        # A spline's or a square's noise always does, and its gaps prove nothing.
        several = len(first.params) > 1
        return _keep_first(doubt, evidence, None if several else _BY_GROUP)
    if doubt := doubts.short_panel(evidence):
        return _keep_first(doubt, evidence)
    if stein is None or not stein.identified:
        return _too_gaussian(evidence)
    if doubt := doubts.small(evidence):
        return _keep_first(doubt, evidence)
    name, notes = _weigh(stein, evidence)
    # The dearer checks are for a gap that would change the answer.
    if stein.hausman < 0.05 or (name == "stein" and _matters(stein, first)):
        if doubt := doubts.leaky(evidence, stein, evidence.flexible.higher):
            return _keep_first(doubt, evidence, _BY_GROUP)
        if doubt := doubts.curved(evidence):
            return _keep_first(doubt, evidence, _BEND)
        if name == "stein":
            notes += _unrepaired(stein, evidence)
    return name, notes


def alternative(plan: Plan, evidence: Evidence, used: str) -> str | None:
    """Name the higher-order moment to show beside first order."""
    candidates = evidence.candidates
    if plan.moment is None and used == "first" and (other := _dissenter(evidence)):
        return other.name  # a warning may name it
    higher = [moment.name for moment in plan.compared if moment.higher_order]
    if plan.members and all(member.higher_order for member in plan.members):
        higher.append(used)
    found = [c for c in candidates.values() if c.name in higher and c.identified]
    # The powers' standard errors are less reliable, so they do not outrank Stein's.
    best = min(
        found,
        key=lambda c: (c.name != used, c.name != "stein", float(np.prod(c.std_err))),
        default=None,
    )
    return None if best is None else best.name


def _level(stein: Candidate, first: Candidate) -> float:
    """Give the level of the Hausman test that spends the budget.

    If the gap's variance is g times first order's, switching when the statistic
    exceeds c adds g·P(χ²(k + 2) > c) to the mean squared error. So a cheap moment
    needs little evidence, or none, and a dear one needs much.
    """
    k, base = len(first.params), np.diag(first.cov)
    cost = (stein.gap_variance / base).max() if base.all() else np.inf
    if cost <= _BUDGET:
        return 1.0
    return max(CLEAR, special.chdtrc(k, special.chdtri(k + 2, _BUDGET / cost)))


def _weigh(stein: Candidate, evidence: Evidence) -> Choice:
    """Choose between first order and a Stein moment that can be trusted."""
    first = evidence.candidates["first"]
    level, test = _level(stein, first), evidence.dependence
    if test is not None and test.pvalue.min() < CLEAR:
        level = min(level, 0.05)  # a rejected assumption is not taken on for nothing
    versus, price = _versus(stein, evidence), _price(stein, first)
    if stein.hausman <= level:
        if stein.hausman < 0.05:
            reason = (
                f"It differs from first order ({versus}), which points to bias from "
                "the first stage that it removes"
            )
        else:
            reason = (
                f"It is close to first order ({versus}) and guards against bias from "
                f"the first stage, with {price}"
            )
        return "stein", (_stein_note(reason, evidence),)
    # Where the Hausman test has little power, the bias may show directly.
    weak = (stein.gap_variance > np.diag(first.cov)).any()
    leak = (evidence.flexible if weak or evidence.narrow else evidence.leaks).first
    worth = np.maximum(first.std_err, np.sqrt(stein.gap_variance) / 2)
    if leak is not None and (hit := doubts.shows(leak, 3.0, worth)).any():
        reason = (
            "The controls still predict the residuals, which biases first order by "
            f"about {number(abs(leak.size[hit][0]), 2)} or more ({versus})"
        )
        return "stein", (_stein_note(reason, evidence),)
    if stein.hausman < _DISAGREE and _matters(stein, first):
        text = (
            f"{_FIRST}, but the stein moment differs from it ({versus}), so the first "
            f'stage may bias it. Try {_BETTER_FIT}, or moment="stein", with {price}.'
        )
        return "first", (Note(text, warning=True),)
    text = (
        f"{_FIRST}. The stein moment, which is less sensitive to errors in the first "
        f"stage, shows no clear bias in it ({versus}) and has {price}."
    )
    return "first", (Note(text), *_underfitted(leak, evidence))


def _stein_note(reason: str, evidence: Evidence) -> Note:
    text = (
        f"The second-order stein moment is used. {reason}. It assumes that the effect "
        "is one constant slope, and that the noise does not depend on the controls."
    )
    test = evidence.dependence
    if test is not None and (hit := test.pvalue < CLEAR).any():
        text += (
            " The residual's variance or skew does vary with them, by about "
            f"{test.effect_size[hit].max():.0%}, but errors in the first stage can "
            "cause that much."
        )
    return Note(text)


def _keep_first(
    doubt: str, evidence: Evidence, remedy: str | None = _BETTER_FIT
) -> Choice:
    """Keep first order, as no higher order can be trusted; warn if they disagree."""
    if remedy is None or (other := _dissenter(evidence)) is None:
        warnings = _underfitted(evidence.flexible.first, evidence)
        return "first", (Note(f"{_FIRST}: {doubt}."), *warnings)
    text = (
        f"The {other.name} moment disagrees with first order "
        f"({_versus(other, evidence)}) but cannot be trusted in its place: {doubt}. "
        f"{_FIRST}, though the gap may mean that the first stage biases it, or that "
        f"the effect is not one constant slope. Try {remedy}."
    )
    return "first", (Note(text, warning=True),)


def _too_gaussian(evidence: Evidence) -> Choice:
    stein = evidence.candidates.get("stein")
    weak = np.ones(len(evidence.candidates["first"].params), dtype=bool)
    if stein is not None:
        weak = stein.strength < stein.needed
    refutes = stein is not None and _dissenter(evidence) is stein
    if refutes or any(c.trials and c.identified for c in evidence.candidates.values()):
        doubt = (
            f"the noise in {named(evidence, weak)} is not far enough from Gaussian to "
            "rely on a higher-order moment"
        )
        return _keep_first(doubt, evidence)
    text = (
        f"{_FIRST}. In this sample the noise in {named(evidence, weak)} is not far "
        "enough from Gaussian to identify a higher-order moment, so that check on the "
        "first stage's bias cannot be made."
    )
    if evidence.narrow:
        return "first", (Note(text), *_underfitted(evidence.flexible.first, evidence))
    return "first", (Note(text), *_underfitted(evidence.leaks.first, evidence, 4.0))


def _refutes(stein: Candidate) -> bool:
    """With few clusters, a moment can be too weak to use and yet refute first order."""
    return bool(stein.strength.min() >= STRONG)


def _dissenter(evidence: Evidence) -> Candidate | None:
    """Find a higher-order moment that is far from first order."""
    first, found = evidence.candidates["first"], evidence.candidates
    for name in ("stein", "skewness", "kurtosis"):
        if (other := found.get(name)) is None or not _matters(other, first):
            continue
        if not (other.identified or (name == "stein" and _refutes(other))):
            continue
        main = name == "stein" and other.identified
        if other.hausman < (_DISAGREE if main else CLEAR):
            return other
    return None


def _underfitted(
    leak: Leak | None, evidence: Evidence, z: float = 3.0
) -> tuple[Note, ...]:
    """Warn if what the first stage left out visibly biases first order."""
    std_err = evidence.candidates["first"].std_err
    if leak is None or not (hit := doubts.shows(leak, z, z / 2 * std_err)).any():
        return ()
    j = int(np.argmax(hit))
    name = evidence.samples[0].names.treatments[j]
    text = (
        "The controls still predict the residuals, so the first stage has missed "
        f"something. The part that shows biases the effect of {name} by about "
        f"{number(leak.size[j], 2)}, beside a standard error of "
        f"{number(std_err[j], 2)}; the whole bias may be far larger. Try "
        f"{_BETTER_FIT}."
    )
    return (Note(text, warning=True),)


def _unrepaired(used: Candidate, evidence: Evidence) -> tuple[Note, ...]:
    """Warn if the first stage misses too much even for a higher-order moment."""
    leak, remainder = evidence.flexible.first, evidence.flexible.remainder
    if leak is None or remainder is None:
        return ()
    hit = doubts.shows(leak, 3.0, used.std_err) & (np.abs(remainder) > used.std_err)
    if not hit.any():
        return ()
    j = int(np.argmax(hit))
    name = evidence.samples[0].names.treatments[j]
    text = (
        f"The first stage has missed more than the {used.name} moment can repair. A "
        f"bias of about {number(remainder[j], 2)} may remain in the effect of {name}, "
        f"beside a standard error of {number(used.std_err[j], 2)}. Try {_BETTER_FIT}."
    )
    return (Note(text, warning=True),)


def _review(plan: Plan, moment: Moment, evidence: Evidence) -> list[Note]:
    """Check a moment that the user chose."""
    if moment.name == "first":
        return []
    used = evidence.candidates[moment.name]
    notes = _weakness(plan, used, evidence)
    higher = [member for member in plan.members if isinstance(member, HigherOrder)]
    if any(member.pooled for member in higher):
        leak = evidence.leaks.higher
        if doubt := doubts.dependent(evidence) or doubts.leaky(evidence, used, leak):
            text = (
                f"The {used.name} estimate may be biased: {doubt}. Use by= if the "
                'noise differs by group, learner="stack" if the first stage fits '
                'poorly, or moment="first".'
            )
            notes.append(Note(text, warning=True))
    for member in higher:
        if (found := evidence.candidates.get(member.name)) is not None:
            notes += known.contradictions(
                found.trials[0].root.conditions, evidence.samples[0]
            )
    if df := used.trials[0].root.j_df:
        statistic = median([trial.root.j_statistic for trial in used.trials])
        if (pvalue := special.chdtrc(df, statistic)) < _DISAGREE:
            text = (
                f"The equations of {used.name} contradict each other (J = "
                f"{statistic:.1f}, {p_text(pvalue)}), so at least one is biased. See "
                "compare_moments()."
            )
            notes.append(Note(text, warning=True))
    if higher and not notes and used.hausman < _DISAGREE:
        text = (
            f"The {used.name} estimate differs from first order "
            f"({_versus(used, evidence)}). That is bias from the first stage which it "
            "removes, if the effect is one constant slope."
        )
        notes.append(Note(text))
    return notes


def _weakness(plan: Plan, used: Candidate, evidence: Evidence) -> list[Note]:
    """Warn of a weak moment, or of a combination whose higher orders are all weak."""
    higher = [evidence.candidates.get(m.name) for m in plan.members if m.higher_order]
    weak = used
    if higher and not any(c is not None and c.identified for c in higher):
        weak = next((c for c in higher if c is not None), used)
    if weak.identified:
        return []
    which = named(evidence, weak.strength < weak.needed)
    cause = f"its equations barely move with the effect of {which}"
    if higher:
        cause = f"to this moment, the noise in {which} looks too close to Gaussian"
    text = (
        f"The {weak.name} moment is not identified, or only weakly: {cause} (strength "
        f"{weak.strength.min():.1f}, where {weak.needed:.0f} is needed). The estimate "
        'and its standard error are unreliable. Use moment="auto" or robust_conf_int().'
    )
    return [Note(text, warning=True)]


def _matters(other: Candidate, first: Candidate) -> bool:
    return bool((np.abs(other.params - first.params) > first.std_err).any())


def _versus(other: Candidate, evidence: Evidence) -> str:
    """Quote the two estimates of the effect on which they differ most."""
    names, j = evidence.samples[0].names.treatments, int(np.argmin(other.hausman_each))
    label = f"for {names[j]}, " if len(names) > 1 else ""
    own, base = (number(c.params[j]) for c in (other, evidence.candidates["first"]))
    return f"{label}{own} against {base}, Hausman {p_text(other.hausman)}"


def _price(stein: Candidate, first: Candidate) -> str:
    ratio = stein.std_err / np.where(first.std_err > 0, first.std_err, np.inf)
    most = "up to " if len(ratio) > 1 else ""
    return f"{most}{ratio.max():.2f} times the standard error"
