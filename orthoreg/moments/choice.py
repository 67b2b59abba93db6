"""The automatic choice of a moment, and the checks on one that was asked for."""

import numpy as np
from scipy import special

from orthoreg.moments import doubts, known
from orthoreg.moments.base import Moment
from orthoreg.moments.checks import Evidence
from orthoreg.moments.comparison import Candidate, median
from orthoreg.moments.doubts import CLEAR, named, p_text
from orthoreg.moments.higher import HigherOrder
from orthoreg.moments.plan import Plan
from orthoreg.moments.probe import Leak
from orthoreg.notes import Note

# What switching may add to the mean squared error when first order is right.
_BUDGET = 0.12
_DISAGREE = 0.01  # the level at which a Hausman test is worth a warning
_FIRST = "The first-order moment is used"
_BETTER_FIT = 'learner="stack" or richer controls'

Choice = tuple[str, tuple[Note, ...]]


def decide(plan: Plan, evidence: Evidence) -> Choice:
    """Name the moment to report, and say why."""
    if plan.moment is not None:
        return plan.moment.name, tuple(_review(plan, plan.moment, evidence))
    if plan.obstacle:
        return "first", (Note(f"{_FIRST}: {plan.obstacle}."),)
    stein = evidence.candidates.get("stein")
    doubt = doubts.discrete(evidence) or doubts.dependent(evidence)
    if doubt:
        return _keep_first(doubt, evidence)
    if stein is None or not stein.identified:
        return _too_gaussian(evidence)
    doubt = doubts.small(evidence) or doubts.leaky(evidence, stein)
    if not doubt and stein.hausman < 0.05:
        doubt = doubts.curved(evidence)
    return _keep_first(doubt, evidence) if doubt else _weigh(stein, evidence)


def alternative(plan: Plan, candidates: dict[str, Candidate], used: str) -> str | None:
    """Name the identified higher-order moment to show beside first order."""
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
        return "stein", (_stein_note(reason),)
    # Where the Hausman test has little power, the bias may show directly.
    leak = evidence.flexible_leak
    worth = np.maximum(first.std_err, np.sqrt(stein.gap_variance) / 2)
    if leak is not None and (hit := doubts.shows(leak, 3.0, worth)).any():
        reason = (
            "The controls still predict the residuals, which biases first order by "
            f"about {abs(leak.size[hit][0]):.2g} or more ({versus})"
        )
        return "stein", (_stein_note(reason),)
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


def _stein_note(reason: str) -> Note:
    return Note(
        f"The second-order stein moment is used. {reason}. It assumes a response that "
        "is linear in the treatment, and noise that does not depend on the controls."
    )


def _keep_first(doubt: str, evidence: Evidence) -> Choice:
    """Keep first order, as no higher order can be trusted; warn if they disagree."""
    note = Note(f"{_FIRST}: {doubt}.")
    warnings = _disagreement(evidence) or _underfitted(evidence.flexible_leak, evidence)
    return "first", (note, *warnings)


def _too_gaussian(evidence: Evidence) -> Choice:
    stein = evidence.candidates.get("stein")
    weak = np.ones(len(evidence.candidates["first"].params), dtype=bool)
    if stein is not None:
        weak = stein.strength < stein.needed
    if any(c.trials and c.identified for c in evidence.candidates.values()):
        doubt = (
            f"the noise in {named(evidence, weak)} is not far enough from Gaussian to "
            "rely on a higher-order moment"
        )
        return _keep_first(doubt, evidence)
    text = (
        f"{_FIRST}. In this sample the noise in {named(evidence, weak)} is too close "
        "to Gaussian to identify a higher-order moment, so that check on the first "
        "stage's bias cannot be made."
    )
    return "first", (Note(text), *_underfitted(evidence.first_leak, evidence))


def _disagreement(evidence: Evidence) -> tuple[Note, ...]:
    """Warn if some higher-order moment is far from first order."""
    first, found = evidence.candidates["first"], evidence.candidates
    for name in ("stein", "skewness", "kurtosis"):
        if (other := found.get(name)) is None or not _matters(other, first):
            continue
        # Only Stein's test keeps its size when the moment is weak.
        if name == "stein":
            level = _DISAGREE if other.identified else CLEAR
        else:
            level = CLEAR if other.identified else 0.0
        if other.hausman < level:
            text = (
                f"The {name} moment disagrees with first order "
                f"({_versus(other, evidence)}) but cannot be trusted in its place. "
                "Either the first stage biases the estimate, or the effect is not "
                f"one constant slope. Try {_BETTER_FIT}; for noise that differs by "
                "group, try moment=Stein(by=...)."
            )
            return (Note(text, warning=True),)
    return ()


def _underfitted(leak: Leak | None, evidence: Evidence) -> tuple[Note, ...]:
    """Warn if what the first stage left out visibly biases first order."""
    std_err = evidence.candidates["first"].std_err
    if leak is None or not (hit := doubts.shows(leak, 4.0, 2 * std_err)).any():
        return ()
    j = int(np.argmax(hit))
    text = (
        "The controls still predict the residuals, so the first stage has missed "
        f"something. That biases the effect of {evidence.samples[0].names.treatments[j]}"
        f" by about {leak.size[j]:+.2g}, beside a standard error of {std_err[j]:.2g}. "
        f"Try {_BETTER_FIT}."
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
        doubt = doubts.dependent(evidence) or doubts.leaky(evidence, used)
        if evidence.dependence is not None:
            two_valued = np.flatnonzero(evidence.samples[0].names.discrete)
            if (evidence.dependence.pvalue[two_valued] < CLEAR).any():
                doubt = doubts.discrete(evidence)
        if doubt:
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
            "removes, if the response is linear in the treatment."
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
    own, base = (_number(c.params[j]) for c in (other, evidence.candidates["first"]))
    return f"{label}{own} against {base}, Hausman {p_text(other.hausman)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _price(stein: Candidate, first: Candidate) -> str:
    ratio = stein.std_err / np.where(first.std_err > 0, first.std_err, np.inf)
    most = "up to " if len(ratio) > 1 else ""
    return f"{most}{ratio.max():.2f} times the standard error"
