"""What a model declares: its score. The engine does the rest."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.checks import Findings, misfit_notes
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.folds import Split
from orthoreg.design import Design, Names
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.formula.build import ModelNeeds
from orthoreg.inference.covariance import Covariance, Scores
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import Estimate, Moment, Request, find, solve
from orthoreg.inference.omitted import Exposure, estimate_exposure
from orthoreg.inference.projection import Projection
from orthoreg.inference.repeats import aggregate, nearest_repeat
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.inference.strength import check_errors
from orthoreg.models.correction import Correction
from orthoreg.models.learn import Learn, learn_all
from orthoreg.notes import Note
from orthoreg.results import EffectResults, Fit
from orthoreg.results.cross_fitted import ScoreResults


def sampling(block: Design) -> dict[str, Any]:
    """Give what covariances need of a block, as keywords for a block of score rows."""
    clusters = tuple(way.codes for way in block.clusters)
    return {
        "weights": block.weights,
        "clusters": clusters,
        "frequencies": block.frequencies,
    }


def sample_of(blocks: Blocks[Any], names: Names, sizes: Sequence[int]) -> Sample:
    """Count and weigh blocks of score rows. Their covariance is set later."""

    def totals(rows: Any, size: int) -> Floats:
        counts = size if rows.frequencies is None else rows.frequencies.sum()
        return np.array([counts, size if rows.weights is None else rows.weights.sum()])

    nobs, weight = blocks.map(totals, blocks.beside(sizes)).total()
    return Sample(blocks, names, round(nobs), float(weight), Covariance())


@dataclass(frozen=True)
class Solution:
    """The reported estimate: the median over the repeats of cross-fitting."""

    name: str  # of the moment
    effects: Effects
    each: Floats  # (repeats, effects)
    repeat: int  # the one nearest the median
    estimate: Estimate  # of that repeat
    notes: tuple[Note, ...] = ()
    sections: dict[str, Any] = field(default_factory=dict)
    first_order: Effects | None = None  # if the moment may be another

    def widened(self, wider: Floats) -> "Solution":
        """Multiply each effect's error, for every moment."""
        factor = np.outer(wider, wider)
        found = self._with(self.effects.cov * factor, lambda n: np.resize(wider, n))
        if (first := self.first_order) is None:
            return found
        return replace(found, first_order=replace(first, cov=first.cov * factor))

    def allowing_for(self, bias: Floats) -> "Solution":
        """Add a bias's square to the covariance of a first-order estimate."""
        cov, std_err = self.effects.cov + np.outer(bias, bias), self.effects.std_err
        wider = np.hypot(1, bias / np.where(std_err > 0, std_err, np.inf))
        found = self._with(cov, lambda n: np.r_[wider, np.ones(n - len(wider))])
        if (first := self.first_order) is None:
            return found
        return replace(found, first_order=replace(first, cov=cov))

    def _with(self, cov: Floats, factors: Callable[[int], Floats]) -> "Solution":
        """Change the covariance, and so many errors in a comparison of moments."""
        found = replace(self, effects=replace(self.effects, cov=cov))
        if (moments := self.sections.get("moments")) is None:
            return found
        frames = {}
        for key in ("frame", "shown"):
            if (x := getattr(moments, key)) is not None:
                own = factors(len(x))
                ratio = x["se_ratio"] * own / np.resize(own[: len(cov)], len(x))
                frames[key] = x.assign(std_err=x["std_err"] * own, se_ratio=ratio)
        sections = self.sections | {"moments": replace(moments, **frames)}
        return replace(found, sections=sections)


@dataclass(frozen=True)
class Repeat:
    """One split's fitted nuisances, the checks on its rows, and its score rows."""

    fit: CrossFit
    findings: Findings
    sample: Sample
    seen: Dataset  # the rows without their controls, which need not be read again
    correction: Correction | None = None
    in_sample: Blocks[Any] | None = None  # the rows from which `irm` made that


class Estimand:
    """A model. It needs only `score`; the other methods are the steps of a fit.

    Its methods run on Dask's workers too, so it holds options and names, never rows.
    """

    label: ClassVar[str] = ""  # in the summary; by default, the name of the class
    title: ClassVar[str] = "Orthogonal Regression Results"
    # The markers that it allows beside treat() and nuisance().
    markers: ClassVar[frozenset[str]] = frozenset()
    results: type[EffectResults] = ScoreResults
    ways: ClassVar[int] = 2  # of clustering, at most
    slopes: ClassVar[bool] = True  # whether it can absorb a slope for each level
    # With several folds, errors that no option names allow for leverage (HC3, CR3).
    jackknifed: ClassVar[bool] = False
    moment: Moment = Projection()  # the equations that the effects solve
    requests: tuple[Request, ...] = ()  # further columns, to arrive in Design.columns
    names: Names
    encoder: Encoder

    def __init__(self, *columns: str) -> None:
        """Name the further columns of the frame that the score reads."""
        self.requests = tuple(Request(name, name) for name in columns)

    def score(self, rows: Design, learn: Learn) -> Score | Sequence[Score]:
        """Give the score of a block of rows. `learn` gives the conditional means."""
        raise NotImplementedError

    def bind(self, encoder: Encoder) -> Self:
        """Give a copy that knows the formula; refuse one that it cannot estimate."""
        used = {
            "absorb": encoder.names.absorbed,
            "instrument": encoder.names.instruments,
            "offset": () if encoder.roles.ratio else encoder.roles.offsets,
        }
        for marker in (m for m in used if used[m] and m not in self.markers):
            raise OrthoregError(f"This model does not take {marker}(). Remove it.")
        bound = copy.copy(self)
        bound.names, bound.encoder = encoder.names, encoder
        return bound

    @property
    def needs(self) -> ModelNeeds:
        """What it asks of its formula."""
        sources = (request.source for request in self.requests)
        names = (getattr(x, "name", x) for x in sources)
        columns = tuple(name for name in names if isinstance(name, str))
        return ModelNeeds(columns, "ratio" in self.markers)

    @property
    def clustered(self) -> bool:
        """Whether the rows come in clusters."""
        return bool(self.encoder.clusters)

    def with_moment(self, moment: Any) -> Self:
        """Take ``fit``'s `moment`."""
        if not isinstance(moment, str) or moment not in ("auto", "first"):
            raise OrthoregError(
                f"moment={moment!r} is not supported: this model has its own "
                "first-order score. Higher-order moments are for plr with a Gaussian "
                "family."
            )
        return self

    def prepare(self, data: Dataset) -> Dataset:
        """Check, drop or reshape rows before the folds are made."""
        return data

    def informative(self, data: Dataset) -> Dataset:
        """Drop rows that absorbed effects fit exactly, each time more are absorbed."""
        return data

    def default_cov_type(self, split: Split) -> str | None:
        """Name a `cov_type` for fits that give none; None leaves the usual one."""
        return None

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Fit the nuisances on one split. A model that iterates overrides this."""
        return learn_all(self.score, fit)

    def score_rows(self, block: Design) -> Any:
        """Give what `moment` reads of a block whose nuisances are fitted."""
        scores = self.score(block, Learn(block))
        scores = (scores,) if isinstance(scores, Score) else tuple(scores)
        return ScoreRows(scores=scores, **sampling(block))

    def sample(self, fit: CrossFit, findings: Findings) -> Sample:
        """Collect one split's score rows. The effects are its names' treatments."""
        data = fit.data
        return sample_of(
            data.blocks.map(self.score_rows).keep(), data.names, data.sizes
        )

    def corrected(self, repeat: Repeat) -> Repeat:
        """Correct the rows' scores for the first stage; see `correction`."""
        return repeat

    def is_steady(self, fit: CrossFit) -> bool:
        """Tell whether the corrected score hardly depends on the folds."""
        return False

    @property
    def n_residuals(self) -> int:
        """Count the treatments, or instruments, whose residuals `residuals` adds up."""
        return len(self.names.instruments or self.names.treatments)

    def residuals(
        self, repeat: Repeat, only: int | None = None
    ) -> tuple[Blocks[Floats], Floats]:
        """Give what the test for groups reads, and the first-order estimates.

        Each row of ``repeat.fit.data`` has three columns: the treatment's residual,
        the structural one, and their weight. Several treatments' are added up, unless
        `only` one is asked for. The groups that the test finds come back in the
        designs' `absorbed` and `clusters`.
        """
        sample = repeat.sample
        params = find("first", self.moment.bind(sample), sample).params

        def signal(rows: Any) -> Floats:
            return rows.scores[0].basis * np.reshape(rows.scores[0].scale, (-1, 1))

        size = np.sqrt(sample.total(lambda rows: (signal(rows) ** 2).sum(axis=0)))
        loadings = 1 / np.where(size > 0, size, np.inf)
        if only is not None:
            loadings *= np.arange(len(loadings)) == only

        def columns(rows: Any) -> Floats:
            error = rows.scores[0].noise(params)
            weights = np.ones(len(error)) if rows.weights is None else rows.weights
            return np.c_[signal(rows) @ loadings, error, weights]

        return sample.blocks.map(columns), params

    def persistence(self, sample: Sample) -> Scores:
        """Give the rows whose autocorrelation chooses the lags of HAC errors."""
        return find(self.moment.name, self.moment.bind(sample), sample).influence

    def misfit(self, r2: pd.Series, units: int) -> list[Note]:
        """Tell of nuisances whose out-of-fold R², on so many `units`, is below zero."""
        return misfit_notes(r2.to_dict(), units)

    def solve(self, samples: Sequence[Sample], misfit: bool) -> Solution:
        """Solve the moment on each repeat.

        `misfit` says that some nuisance is predicted worse than by its mean.
        """
        solved = [solve(self.moment, sample) for sample in samples]
        each = np.array([one.params for one in solved])
        params, cov = aggregate(list(each), [one.cov for one in solved])
        repeat = nearest_repeat(each, params, cov.diagonal())
        effects, notes = check_errors(samples[repeat], solved[repeat], params, cov)
        return Solution(self.moment.name, effects, each, repeat, solved[repeat], notes)

    def exposure(self, sample: Sample) -> Exposure:
        """Give what a benchmark of ``sensitivity`` reads of a further fit."""
        return estimate_exposure(sample)

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the model's own facts, sections and notes to the results."""
        return fit
