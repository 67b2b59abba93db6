"""How well the arms overlap: the summary's table, the warning, balance and the plot."""

from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import add_each
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import ScoreRows
from orthoreg.models.doubly_robust import propensity_floors
from orthoreg.models.irm.arms import Arms
from orthoreg.models.irm.score import DoublyRobust
from orthoreg.notes import Note
from orthoreg.results import plots
from orthoreg.results.sections import Section

_EDGES = np.linspace(0, 1, 41)
UNMATCHED = 0.05  # the share of the population without counterparts that warns
_SHOWN = 15  # controls in the plot


def plot(histogram: pd.DataFrame, balance: pd.DataFrame) -> Any:
    """Draw the propensities by arm, and the least balanced controls."""
    figure, (left, right) = plots.subplots(1, 2, figsize=(11, 4.5))
    two = len(histogram) == 2
    for label, shares in histogram.iterrows():
        style = {"fill": two, "alpha": 0.55 if two else 1, "linewidth": 1.5}
        left.stairs(shares, _EDGES, label=plots.plain(label), **style)
    of = plots.plain(histogram.index[1]) if two else "each arm"
    left.set(title="Overlap", xlabel=f"Propensity of {of}", xlim=(0, 1))
    left.set_ylabel("Share of the arm's rows" if two else "Share of all rows")
    left.legend()

    worst = balance.abs().groupby("control", sort=False).max()
    worst = worst.loc[worst.max(axis=1).nlargest(_SHOWN).index]
    places = np.arange(len(worst))
    for name, marker, colour in (("before", "o", "0.55"), ("after", "D", "C2")):
        label = f"{name.capitalize()} weighting"
        right.plot(
            worst[name], places, marker, color=colour, label=label, clip_on=False
        )
    right.axvline(0.1, color="0.5", linewidth=0.8, linestyle="dashed")
    right.set_yticks(places, map(plots.plain, worst.index))
    right.set(title="Balance", xlabel="Absolute standardised difference")
    right.set(xlim=(0, None), ylim=(max(len(worst), 1) - 0.5, -0.5))
    right.legend(loc="lower right")
    return figure


def _counts(rows: Any, nobs: int) -> Floats:
    return np.ones(nobs) if rows.frequencies is None else rows.frequencies


def _weights(rows: Any, nobs: int) -> Floats:
    return np.ones(nobs) if rows.weights is None else rows.weights


def by_arm(
    sample: Sample, weighting: DoublyRobust, labels: tuple[str, ...]
) -> tuple[Section, Section]:
    """Give the summary's table, and the histogram of the propensities.

    Two arms show the one propensity in each arm's rows. More show each arm's in all.
    """
    size = len(labels)

    def shown(rows: ScoreRows, arm: int) -> tuple[Floats, Floats]:
        m, own = rows.columns["propensity"], rows.columns["arm"] == arm
        counts = _counts(rows, len(m))
        return (m[own, 1], counts[own]) if size == 2 else (m[:, arm], counts)

    def extremes(rows: ScoreRows) -> Floats:
        each = [shown(rows, arm)[0] for arm in range(size)]
        return np.array([[-m.min(initial=1), m.max(initial=0)] for m in each])

    def sums(rows: ScoreRows) -> tuple[Floats, ...]:
        arm, kept = rows.columns["arm"], rows.columns["kept"]
        counts, own = _counts(rows, len(arm)), _weights(rows, len(arm))
        clipped = (rows.columns["unclipped"] != rows.columns["propensity"]).any(axis=1)
        totals = [
            np.bincount(arm, counts * x, size) for x in (1, clipped & kept, ~kept)
        ]
        weights = own * np.array(
            [weighting.weights(rows.columns, a) for a in range(1, size)]
        )
        pairs = (shown(rows, a) for a in range(size))
        bins = [np.histogram(m, _EDGES, weights=w)[0] for m, w in pairs]
        kish = weights.sum(axis=-1), weights**2 @ (1 / counts)
        return np.array(totals), np.array(bins), *kish

    (count, clipped, trimmed), bins, total, squares = sample.blocks.reduce(
        sums, add_each
    )
    effective = total**2 / squares
    ends = np.max(sample.blocks.reduce(lambda rows: [extremes(rows)]), axis=0)
    frame = pd.DataFrame(
        {
            "rows": count,
            "effective": np.r_[effective[:, 1].min(), effective[:, 0]],
            "min": -ends[:, 0],
            "max": ends[:, 1],
            "clipped": clipped,
            "trimmed": trimmed,
        },
        list(labels),
    )
    whole = ["rows", "effective", "clipped", "trimmed"]
    frame[whole] = frame[whole].round().astype(int)
    headings = {"min": "propensity min", "effective": "effective size"}
    histogram = pd.DataFrame(bins / bins.sum(axis=1, keepdims=True), list(labels))
    return Section(frame, "Overlap", headings, ("min", "max")), Section(histogram)


def balance(
    data: Dataset, sample: Sample, weighting: DoublyRobust, labels: tuple[str, ...]
) -> pd.DataFrame:
    """Give each control's difference in means, over its pooled unweighted spread."""
    origin = data.head.dense[0]  # or the squares of large values would lose the spread

    def sums(block: Design, rows: ScoreRows) -> Floats:
        arm = rows.columns["arm"]
        each = [
            [arm == a, arm == 0, *weighting.weights(rows.columns, a)]
            for a in range(1, len(labels))
        ]
        weights = np.vstack(each) * _weights(block, len(arm))
        parts = [np.ones((len(arm), 1)), block.dense - origin, block.sparse]
        powers = [[weights @ x**p for x in parts if x is not None] for p in (1, 2)]
        return np.array([np.hstack(found) for found in powers])

    totals = data.blocks.map(sums, sample.blocks).total()
    means, squares = (totals[..., 1:] / totals[..., :1]).reshape(
        2, len(labels) - 1, 4, totals.shape[-1] - 1
    )
    spread = np.sqrt(np.maximum(squares - means**2, 0)[:, :2].mean(axis=1))
    gaps = (means[:, ::2] - means[:, 1::2]) / np.where(spread, spread, np.inf)[:, None]
    index = pd.MultiIndex.from_product(
        [labels[1:], data.names.controls], names=["arm", "control"]
    )
    table = pd.DataFrame(gaps.swapaxes(1, 2).reshape(-1, 2), index, ["before", "after"])
    return table.droplevel("arm") if len(labels) == 2 else table


def changes(table: pd.DataFrame, trim: float) -> list[str]:
    """Say what was trimmed and clipped, given the table of `by_arm`."""
    texts, (rows, clipped, trimmed) = [], table[["rows", "clipped", "trimmed"]].sum()
    if trimmed:
        texts.append(
            f"trim={trim:g} left out {trimmed:,} of the rows for their extreme "
            f"propensities, so the estimate is about the other {rows - trimmed:,} only."
        )
    if clipped:
        texts.append(
            f"In {clipped:,} of the rows the propensity was clipped, to the range "
            "shown. That limits their weights; the estimate is still about them too."
        )
    return texts


def unmatched(sample: Sample, counts: Floats, weights: Floats) -> Floats:
    """Give the shares of three populations that have almost no counterparts.

    They are all rows, the treated and the reference arm. A row has none if an arm that
    it is compared with is less likely there than its `floors` allow.
    """
    least = [floors(x, counts, weights) for x in ("ate", "att", "atu")]

    def flags(rows: ScoreRows) -> Floats:
        m, treated = rows.columns["unclipped"], rows.columns["arm"] > 0
        members = np.array([treated | True, treated, ~treated]) & rows.columns["kept"]
        alone = [np.logical_or.reduce([*map(np.less, m.T, x)]) for x in least]
        return np.vstack([members & alone, members]).T

    alone, members = np.split(sample.mean(flags), 2)
    return alone / members


def floors(estimand: str, counts: Floats, weights: Floats) -> Floats:
    """Give each arm's least propensity; 0 if the estimand does not divide by it."""
    if estimand == "overlap":
        return np.zeros(len(counts))
    if estimand != "atu":
        return propensity_floors(counts, estimand == "att", weights)
    pairs = ([arm, 0] for arm in range(1, len(counts)))
    return np.r_[0, [propensity_floors(counts[x], True, weights[x])[0] for x in pairs]]


def warning(shares: Floats, arms: Arms, estimand: str) -> list[Note]:
    """Warn of poor overlap, from the `unmatched` shares, and say what can be had."""
    poor, own = shares > UNMATCHED, {"att": 1, "atu": 2}.get(estimand, 0)
    hopeless = shares[0] > 1 - UNMATCHED and poor[1]
    if not (hopeless if estimand == "overlap" else poor[own]):
        return []
    two = len(arms.labels) == 2
    whom = ("the rows", "the treated rows", "the untreated rows")[own]
    other = "the other arm" if two else "some other arm"
    other = f"the arm {arms.labels[0]}" if estimand == "att" else other
    trim = f"trim={0.2 / len(arms.labels):.2g}"
    remedies = [f"the effect on the rows that overlap: use {trim}"]
    if arms.role == "treatment":
        remedies = [
            *['the effect on the treated: use estimand="att"'] * (not poor[1]),
            *['the effect on the untreated: use estimand="atu"'] * (not poor[2]),
            f'the effect on the rows that overlap: use estimand="overlap", or {trim}',
        ]
    advice = f"The data better support {'. They also support '.join(remedies)}."
    if hopeless:  # trimming would leave nothing
        advice = "If the controls decide the arm, as post × group does, use did or plr."
        advice += " If a cutoff does, use rd."
    text = (
        f"Overlap is poor: {shares[own]:.0%} of {whom} have almost no "
        f"counterparts in {other}. For them the estimate extrapolates the outcome's "
        f"model, and its interval may be too narrow. {advice}"
    )
    return [Note(text, warning=True)]
