"""Propensities that an experiment's design gives, and tests of them by the arms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.inference.gmm import Request
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import ScoreRows
from orthoreg.notes import Note, listing

DESIGNED = "designed"  # the key of these propensities in the score's rows
_ROUNDING = 0.005  # in each arm's chance, as when a third is typed as .33
_LEVEL = 0.001  # of the tests; a false alarm stops a sound experiment


@dataclass(frozen=True)
class Assignment:
    """The option `propensity`. Each chance is a number, or a request for a column."""

    keys: tuple[Any, ...] | None  # the arms that a dict names
    chances: tuple[float | Request, ...]

    @classmethod
    def read(cls, option: Any) -> "Assignment":
        """Check all that needs no rows."""
        if not isinstance(option, Mapping):
            return cls(None, (_chance(option, "propensity"),))
        each = (_chance(x, f"propensity[{key!r}]") for key, x in option.items())
        return cls(tuple(option), tuple(each))

    @property
    def requests(self) -> tuple[Request, ...]:
        """The columns that it reads."""
        return tuple(x for x in self.chances if isinstance(x, Request))

    def by_arm(self, labels: tuple[str, ...], data: Dataset) -> "Assignment":
        """Put the chances in the arms' order, and check them in every row."""
        chances = self.chances
        example = ", ".join(f"{_value(x)!r}: ..." for x in labels[:4])
        example = f"Give one for each arm, as in propensity={{{example}}}."
        if self.keys is not None:
            places = [_place(key, labels) for key in self.keys]
            if sorted(places) != list(range(len(labels))):
                raise OrthoregError(
                    f"propensity names {listing([repr(x) for x in self.keys])}, and "
                    f"the arms in the rows are {listing(labels)}. {example}"
                )
            chances = tuple(chances[j] for j in np.argsort(places))
        elif len(labels) > 2:
            (first,) = chances
            if isinstance(first, Request) or abs(first - 1 / len(labels)) > _ROUNDING:
                raise OrthoregError(
                    f"With {len(labels)} arms, one propensity does not say how the "
                    f"rows were shared out. {example}"
                )
            chances *= len(labels)
        found = replace(self, chances=chances)
        found._check(data)
        return found

    def propensities(self, block: Design) -> Floats:
        """Give a column per arm. Constants take no memory."""
        given = self._given(block)
        given = np.c_[1 - given, given] if given.shape[1] == 1 else given
        given = given / given.sum(axis=1, keepdims=True)
        return np.broadcast_to(given, (block.nobs, given.shape[1]))

    def _given(self, block: Design) -> Floats:
        each = [
            block.columns[x.key] if isinstance(x, Request) else np.full(1, x)
            for x in self.chances
        ]
        return np.column_stack(np.broadcast_arrays(*each))

    def _check(self, data: Dataset) -> None:
        def faults(block: Design) -> list[Floats]:
            given = self._given(block)
            outside, total = (given <= 0) | (given >= 1), given.sum(axis=1)
            off = np.abs(total - 1) > _ROUNDING * given.shape[1] - 1e-9
            return [
                np.c_[np.nonzero(outside)[1], given[outside]][:1],
                total[off & (given.shape[1] > 1)][:1],
            ]

        outside, totals = data.blocks.reduce(
            faults, lambda *both: list(map(np.concatenate, zip(*both, strict=True)))
        )
        if len(outside):
            request = self.chances[int(outside[0, 0])]
            assert isinstance(request, Request)
            raise DataError(
                f"{request.key} is {outside[0, 1]:g} in some rows, and a chance must "
                "lie strictly between 0 and 1. Divide percentages by 100. Leave out "
                "rows that could get only one arm, with subset=."
            )
        if len(totals):
            raise DataError(
                f"The arms' propensities must add up to 1, and they add up to "
                f"{totals[0]:.4g}{' in some rows' * bool(self.requests)}. If an arm "
                "was left out, divide the others' chances by their sum."
            )


def _chance(value: Any, what: str) -> float | Request:
    if isinstance(value, str):
        return Request(f"{what} ({value})", value)
    if np.ndim(value) == 1 and not isinstance(value, list | tuple):
        return Request(what, value)
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise OrthoregError(
            f"{what} must be a chance strictly between 0 and 1 or a column's name, not "
            f"{value!r:.60}. For several arms, give a dict of those by arm."
        )
    return float(value)


def _value(label: str) -> str:
    """Give "b" of "arm = b"."""
    return label.partition(" = ")[2] if label.count(" = ") == 1 else label


def _place(key: Any, labels: tuple[str, ...]) -> int:
    """Find the arm that a key names. As in a dict, 1, 1.0 and True are one key."""
    texts = {str(key)}
    if isinstance(key, Real | np.bool_):
        texts |= {f"{float(key):.10g}", str(float(key))}
        texts |= {str(bool(key))} if key in (0, 1) else set()
    found = [j for j, x in enumerate(labels) if texts & {x, _value(x)}]
    return found[0] if len(found) == 1 else -1


def contradictions(sample: Sample, labels: tuple[str, ...]) -> list[Note]:
    """Warn if the arms were not assigned as the design says.

    Then 1[A = a] − m_a has mean zero, also times m_a and times the predicted outcome.
    """

    def counted(rows: ScoreRows) -> ScoreRows:  # the design knows no weights
        return replace(rows, weights=rows.frequencies)

    sample = replace(sample, blocks=sample.blocks.map(counted), weight=sample.nobs)
    size, tested = len(labels), slice(len(labels) == 2, None)

    def plain(rows: ScoreRows) -> Floats:
        columns = rows.columns
        members = columns["arm"] == np.c_[:size]
        # A block's constant is fitted on all its rows, and so knows their arms.
        predicted = columns["means"][:, 0].mean(axis=1) * ("compared" not in columns)
        return np.vstack([members, columns[DESIGNED].T, predicted]).T

    seen, designed, (centre,) = np.split(sample.mean(plain), [size, 2 * size])

    def factors(rows: ScoreRows) -> tuple[Floats, Floats, Floats]:
        member, m, predicted = np.split(plain(rows).T, [size, 2 * size])
        z = np.broadcast_arrays(1.0, m - designed[:, None], predicted - centre)
        return member[tested], m[tested], np.array(z)[:, tested]

    def products(rows: ScoreRows) -> Floats:
        member, m, z = factors(rows)
        return np.vstack([*((member - m) * z), *(m * (1 - m) * z**2)]).T

    mean, least = np.split(sample.mean(products), 2)
    variance = least / sample.nobs
    if not sample.covariance.independent:  # whole clusters may have been assigned
        cov = sample.cov(lambda rows: products(rows)[:, : len(mean)] - mean)
        variance = np.maximum(variance, np.diag(cov))
    scale = np.repeat([1, 1, centre**2], len(mean) // 3)
    varies = least > 1e-18 * scale
    t = np.abs(mean) / np.sqrt(np.where(varies, variance, np.inf))
    each = 2 * stats.t.sf(t, sample.max_df).reshape(3, -1)
    counts, chances, outcomes = each.min(axis=1) * each.shape[1]
    ending = "Until the cause is found, the estimate may be biased."
    if counts < _LEVEL:
        arm = np.arange(size)[tested][each[0].argmin()]
        text = (
            f"The arms' sizes contradict the propensity ({_p(counts)}): {labels[arm]} "
            f"has {seen[arm] * sample.nobs:,.0f} rows, and the design gives it about "
            f"{designed[arm] * sample.nobs:,.0f}. This sample ratio mismatch is how "
            "lost rows, a faulty assignment or a wrong propensity= show."
        )
    elif chances < _LEVEL:
        text = (
            f"The arms' sizes contradict the propensity ({_p(chances)}): they add up, "
            "but do not follow it where it is high or low. Check that each column is "
            f"the chance of its own arm; a single one is that of {labels[-1]}."
        )
    elif outcomes < _LEVEL:
        text = (
            "The arms differ in what their controls predict, by more than the "
            f"propensity allows ({_p(outcomes)}). Either a control was measured after "
            "the assignment, or that was not as stated: then leave out propensity=."
        )
    else:
        return []
    return [Note(f"{text} {ending}", warning=True, kind="sample_ratio")]


def _p(value: float) -> str:
    return f"p = {value:.1g}" if value > 1e-10 else "p < 1e-10"
