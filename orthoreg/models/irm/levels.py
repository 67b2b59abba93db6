"""Each arm's mean outcome, of which the fit's effects are the differences."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

import numpy as np
import pandas as pd
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.formula import Encoder
from orthoreg.formula.coding import Levels
from orthoreg.formula.roles import factors_of
from orthoreg.inference.covariance import with_unknown
from orthoreg.inference.effects import Effects
from orthoreg.linalg import inverse
from orthoreg.models.irm import arms
from orthoreg.models.irm.score import Target, differences


class Means(TypedDict):
    """What results keep of the means."""

    effects: Effects
    # Each arm beside its reference, as positions among the means, (2, comparisons),
    # and their differences. There are none along a numeric modifier.
    pairs: Ints
    differences: Effects | None
    ends: tuple[float, float]  # the least and the greatest outcome
    # By mean, its rows whose outcome is not 0, and those where it is not 1.
    events: Floats


@dataclass(frozen=True)
class MeanLayout:
    """Which means there are. They are solved as coefficients on the modifiers."""

    targets: tuple[Target, ...]  # the reference's come first
    labels: tuple[str, ...]  # by target
    references: tuple[int, ...]  # by other arm, the target that it is compared with
    columns: tuple[str, ...]  # the names of the modifiers' columns, by effect
    # The basis in each group, if the modifiers only sort the rows into groups.
    groups: pd.DataFrame | None
    ends: tuple[float, float]  # these two are as in `Means`
    events: Floats

    @classmethod
    def of(
        cls, encoder: Encoder, data: Dataset, labels: tuple[str, ...], estimand: str
    ) -> "MeanLayout":
        """Give the reference one mean, or one for each population and basis."""
        effects = differences(arms.effect_arms(encoder))
        columns = arms.modifier_names(encoder)
        keys = [
            (one.treated * (estimand == "att"), *(columns[j] for j in one.columns))
            for one in effects
        ]
        distinct = list(dict.fromkeys(keys))
        shared = [effects[keys.index(key)] for key in distinct]
        targets, start = [], 0
        for arm, one in [(0, x) for x in shared] + [(x.treated, x) for x in effects]:
            at = start + np.arange(len(one.columns))
            targets.append(Target((arm,), one.treated, one.columns, at))
            start += len(at)
        names = [labels[one.arms[0]] for one in targets]
        for i, one in enumerate(shared if shared[1:] else ()):
            names[i] += f" | {labels[one.treated]}"
        references = tuple(map(distinct.index, keys))
        groups = _groups(encoder, data, effects)
        low, high = data.blocks.reduce(_ends, lambda *both: np.maximum(*both))
        seen = (float(-low), float(high)), _events(encoder, data, targets, groups)
        return cls(tuple(targets), tuple(names), references, columns, groups, *seen)

    @property
    def coefficients(self) -> tuple[str, ...]:
        """The names of what is solved."""
        return tuple(
            ":".join(filter(None, (label, self.columns[j])))
            for label, one in zip(self.labels, self.targets, strict=True)
            for j in one.columns
        )

    @property
    def _pairs(self) -> Ints:
        """For each effect, the coefficient of its arm and of the reference."""
        found = np.empty((2, len(self.columns)), dtype=int)
        others = self.targets[-len(self.references) :]
        for one, reference in zip(others, self.references, strict=True):
            found[:, one.columns] = one.effects, self.targets[reference].effects
        return found

    def means(self, solved: Effects, fit: Effects) -> Means:
        """Give the means by group, from the `solved` coefficients and the effects."""
        pairs, every = self._pairs, np.eye(len(solved.params))
        solved = _agreeing(solved, every[pairs[0]] - every[pairs[1]], fit)
        if self.groups is None:
            return self._record(solved, pairs[:, :0], None)
        basis = self.groups.to_numpy()
        matrix = linalg.block_diag(*(basis[:, one.columns] for one in self.targets))
        names = [
            ", ".join(filter(None, (label, group)))
            for label in self.labels
            for group in self.groups.index
        ]
        gaps = matrix[pairs[0]][:, pairs[0]]
        if (np.sort(gaps, axis=1) == np.eye(len(gaps))[-1]).all():
            pairs, found = pairs[:, gaps.argmax(axis=0)], fit  # an effect by group
        else:
            found = fit.map(gaps, [names[i] for i in pairs[0]])
        return self._record(solved.map(matrix, names), pairs, found)

    def _record(self, means: Effects, pairs: Ints, gaps: Effects | None) -> Means:
        return Means(
            effects=means,
            pairs=pairs,
            differences=gaps,
            ends=self.ends,
            events=self.events,
        )


def _ends(block: Design) -> Floats:
    return np.array([(s * block.outcome).max(initial=-np.inf) for s in (-1, 1)])


def _events(
    encoder: Encoder, data: Dataset, targets: list[Target], groups: pd.DataFrame | None
) -> Floats:
    """Count them from the rows, as an adjusted mean of none is not quite zero."""
    if groups is None or encoder.names.instruments:
        return np.empty((2, 0))

    def sums(block: Design) -> Floats:
        basis, arm = arms.basis(encoder, block), arms.arm_of(block.treatment)
        others = block.outcome != 0, block.outcome != 1
        own = [(arm == x.arms[0], basis[:, x.columns]) for x in targets]
        return np.array([[(rows & y) @ h for y in others] for rows, h in own])

    counts = [
        np.linalg.solve(groups.iloc[:, one.columns].T, totals.T)
        for one, totals in zip(targets, data.blocks.reduce(sums), strict=True)
    ]
    return np.vstack(counts).T.round()


def _agreeing(means: Effects, contrasts: Floats, fit: Effects) -> Effects:
    """Move the means, by their regression on the contrasts, until those are the fit's.

    So they share its median over repeats, and its allowance for bias.
    """
    cov, target = np.nan_to_num(means.cov), np.nan_to_num(fit.cov)
    gain = cov @ contrasts.T @ inverse(contrasts @ cov @ contrasts.T)[0]
    # With few clusters that regression leaves some directions open.
    gain += np.linalg.pinv(contrasts) @ (np.eye(len(contrasts)) - contrasts @ gain)
    rest = np.eye(len(cov)) - gain @ contrasts
    params = rest @ means.params + gain @ fit.params
    cov = with_unknown(
        rest @ cov @ rest.T + gain @ target @ gain.T, np.isnan(means.std_err)
    )
    df = np.minimum(means.df, fit.max_df)
    return replace(means, params=params, cov=cov, df=df, influence=None)


def _groups(
    encoder: Encoder, data: Dataset, effects: tuple[Target, ...]
) -> pd.DataFrame | None:
    """Give the basis in each group, if every arm has an effect of its own in each."""
    width = len(encoder.names.treatments)
    if not encoder.names.varying:
        return pd.DataFrame(np.ones((1, width)), [""])
    factors = factors_of(encoder.roles.modifiers)

    def some(table: pd.DataFrame) -> pd.DataFrame:
        return table.drop_duplicates().head(width + 1)

    def distinct(block: Design) -> pd.DataFrame:
        columns = [block.factors[x].reshape(block.nobs, -1)[:, 0] for x in factors]
        return some(pd.DataFrame(np.c_[*columns, arms.basis(encoder, block)]))

    table = data.blocks.reduce(distinct, lambda *both: some(pd.concat(both)))
    table = table.sort_values(list(range(len(factors))))
    values, basis = np.split(table.to_numpy(), [len(factors)], axis=1)
    for one in effects:
        rank = np.linalg.matrix_rank(basis[:, one.columns])
        if not rank == len(one.columns) == len(basis):
            return None
    label = partial(_label, encoder)
    return pd.DataFrame(basis, [", ".join(map(label, factors, x)) for x in values])


def _label(encoder: Encoder, factor: str, value: float) -> str:
    coding = encoder.codings[factor]
    level = coding.levels[int(value)] if isinstance(coding, Levels) else f"{value:.10g}"
    return f"{arms.shown_name(encoder, factor)} = {level}"
