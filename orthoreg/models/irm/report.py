"""What the summary of `irm` says: the estimand, an experiment's arms, compliance."""

from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.inference import strength
from orthoreg.inference.gmm import Estimate, solve
from orthoreg.inference.projection import Projection, ScoreConditions
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import ScoreRows
from orthoreg.models.irm.assignment import DESIGNED
from orthoreg.models.irm.score import DoublyRobust
from orthoreg.notes import Note, amount
from orthoreg.results import Fit
from orthoreg.results.sections import Section

NAMES = {"ate": "ATE", "att": "ATT", "atu": "ATU", "overlap": "Overlap", "late": "LATE"}
_MOST_MEANS = 30  # that the summary lists


def estimand_of(fit: Fit) -> str:
    """Read the estimand back from the summary's first table."""
    return dict(fit.left)["Estimand"].partition(",")[0].lower()


def population_in_words(estimand: str, labels: tuple[str, ...], trimmed: bool) -> str:
    """Say whom an estimand is about."""
    reference, *others = labels
    weight = "the harmonic mean of the propensities" if others[1:] else "m(1 − m)"
    return {
        "ate": "all rows" + " that trim keeps" * trimmed,
        "att": "that arm's own rows" if others[1:] else f"the rows with {others[0]}",
        "atu": f"the rows with {reference}",
        "overlap": f"the rows weighted by {weight}",
        "late": "the compliers, whose treatment the instrument changes",
    }[estimand]


def estimand_in_words(estimand: str, labels: tuple[str, ...], trimmed: bool) -> str:
    """Say what was estimated, and on whom."""
    name = {
        "ate": "average treatment effect (ATE)",
        "att": "average effect on the treated (ATT)",
        "atu": "average effect on the untreated (ATU)",
        "overlap": "overlap-weighted average effect",
        "late": "local average treatment effect (LATE)",
    }[estimand]
    arm = labels[1] if len(labels) == 2 else "each arm"
    whom = population_in_words(estimand, labels, trimmed)
    return f"The estimand is the {name} of {arm} against {labels[0]}, over {whom}."


def with_arms(fit: Fit, sample: Sample, counts: Floats, labels: tuple[str, ...]) -> Fit:
    """Lead an experiment's summary with the arms' sizes and means."""

    def designed(rows: ScoreRows) -> Floats:
        m = rows.columns[DESIGNED]
        return (np.ones(len(m)) if rows.frequencies is None else rows.frequencies) @ m

    shares = np.array([counts, sample.total(designed)]) / counts.sum()
    columns = {"rows": counts.round().astype(int), "share": shares[0]}
    table = pd.DataFrame(columns | {"by design": shares[1]}, list(labels))
    by_group = None
    if not isinstance(found := fit.sections["means"], str):
        one = found["effects"]
        means = pd.DataFrame({"mean": one.params, "std err": one.std_err}, one.names)
        if one.names == labels:
            table = table.join(means)
        elif len(means) <= _MOST_MEANS:
            by_group = Section(means, "Means", leads=True)
    sizes = Section(table, "Arms", {}, ("share", "by design"), leads=True)
    return fit.extended(sizes=sizes, means_by_group=by_group)


def variance_removed(fit: Fit, sample: Sample, weighting: DoublyRobust) -> list[Note]:
    """Set the errors against those of the same comparison without the controls."""

    def unadjusted(rows: ScoreRows) -> ScoreRows:
        arm, means = rows.columns["arm"], rows.columns["means"]
        observed = rows.columns["residuals"] + means[np.arange(len(arm)), :, arm]
        columns = rows.columns | {"means": 0 * means, "residuals": observed}
        if columns.pop("compared", None) is not None:  # nor any blocks
            columns["propensity"] = columns[DESIGNED]
        scores = replace(weighting, normalize=True).scores(columns)
        return replace(rows, scores=tuple(scores), corrected=())

    if not fit.names.controls:
        return []
    if "Absorbed" in dict(fit.left):  # their constants then cost no degrees of freedom
        sample = replace(sample, covariance=replace(sample.covariance, correction=1.0))
    plain = solve(Projection(), replace(sample, blocks=sample.blocks.map(unadjusted)))
    before, after = np.diag(plain.cov), np.diag(fit.cov)
    if not (known := np.isfinite(after) & (before > 0)).any():
        return []
    share, j = 1 - np.mean(after[known] / before[known]), int(known.argmax())
    part = f"{share:.{0 if share > 0.1 else 1}%}" if share >= 0.001 else "none"
    text = (
        f"The controls removed {part} of the variance"
        f"{', on average' * (len(after) > 1)}. Without them, {fit.names.treatments[j]} "
        f"would be {amount(plain.params[j])}, with a standard error of "
        f"{amount(before[j] ** 0.5, 3)}."
    )
    return [Note(text)]


def with_compliance(fit: Fit, estimate: Estimate, sample: Sample) -> Fit:
    """Add the instrument's effect on the treatment, and its t² as the F."""
    noise = np.diag(sample.cov(lambda rows: estimate.leverage(rows) - 1))
    columns = {"effective_f": 1 / np.maximum(noise, np.finfo(float).eps)}
    slope = cast(ScoreConditions, estimate.conditions).linear()[1]
    if np.count_nonzero(np.abs(slope) > 1e-12) == len(slope):  # one effect, or groups
        columns["compliers"] = np.abs(np.diag(slope))
    table = pd.DataFrame(columns, list(fit.names.treatments))
    headings = {"effective_f": "effective F", "compliers": "share of compliers"}
    section = Section(table, "Instrument strength", headings, tuple(headings))
    return fit.extended(*strength.weak_instruments(table), instruments=section)
