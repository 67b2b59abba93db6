"""The model with a slope for each level: its solution and its report.

`plr` takes it for ``treat(price):C(sku)`` whatever the number of levels, unless there
is an instrument or a family other than Poisson; see `formula.by_level`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from statsmodels.genmod.families import Poisson

from orthoreg._typing import Bools, Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit import categories
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES, CrossFit
from orthoreg.design import Design
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.inference.covariance import Scores
from orthoreg.inference.effects import Effects
from orthoreg.inference.factored import Factored
from orthoreg.inference.gmm import Estimate
from orthoreg.inference.omitted import Exposure
from orthoreg.inference.repeats import nearest_repeat
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.by_level.conditions import LevelConditions, gaussianity, summed
from orthoreg.models.by_level.errors import LevelErrors, LevelSandwich, scaled
from orthoreg.models.by_level.first_stage import LevelFit, Solved
from orthoreg.models.by_level.margins import level_margins
from orthoreg.models.by_level.misfit import revealed_bias
from orthoreg.models.by_level.predictor import index_predictor
from orthoreg.models.by_level.regression import LevelRows
from orthoreg.models.by_level.results import LinearLevelResults, PoissonLevelResults
from orthoreg.models.estimand import Estimand, Repeat, Solution, sample_of, sampling
from orthoreg.models.plr.estimation import bias_warning
from orthoreg.notes import Note, listing
from orthoreg.results import Fit
from orthoreg.results.prediction import retransformation

_SELECTED = Note(
    "Many levels lack an estimate because of their outcomes, so the others are no fair "
    "sample, and their averages and totals are biased. Fit without folds=1.",
    warning=True,
)


def has_slopes(pooled: Any) -> bool:
    """Tell whether a model's fixed effects can be fitted with no bias in its slopes."""
    family = getattr(pooled, "family", None)
    return family is None or (isinstance(family, Poisson) and pooled.link == "log")


@dataclass(frozen=True)
class _Crossed(CrossFit):
    steps: LevelFit | None = None
    solved: Solved | None = None


@dataclass(frozen=True)
class LevelSample(Sample):
    """A sample with the regression that it is from, which results do not keep."""

    fit: Any = None

    def plain(self) -> Sample:
        """Leave the regression out."""
        return Sample(*(getattr(self, field.name) for field in fields(Sample)))


class ByLevel(Estimand):
    """The partially linear or Poisson model `pooled`, with a slope for each level."""

    label = "OrthoGMM"
    markers = frozenset({"absorb", "offset"})
    jackknifed = True  # a level may have few rows

    def __init__(self, pooled: Estimand) -> None:
        self.pooled, self.poisson = pooled, hasattr(pooled, "family")
        self.names, self.encoder = pooled.names, pooled.encoder
        self.results = PoissonLevelResults if self.poisson else LinearLevelResults
        assert pooled.encoder.level_term is not None
        self.term = term = pooled.encoder.level_term
        # The effects' positions, if the levels' come first.
        positions = np.arange(len(self.names.treatments))
        self.order = np.r_[positions[term.effects], np.delete(positions, term.effects)]

    def with_moment(self, moment: Any) -> Self:
        """Refuse any moment but the first, as the pooled model does."""
        self.pooled.with_moment(moment)
        if not isinstance(moment, str) or moment not in ("auto", "first"):
            raise OrthoregError(
                'Effects by level take only moment="first". For another, give each '
                "level a column of its own, as in treat(price) * C(brand)."
            )
        return self

    def prepare(self, data: Dataset) -> Dataset:
        """Absorb the levels."""
        return self.pooled.prepare(data).map(self._absorbing)

    def _absorbing(self, block: Design) -> Design:
        """Absorb the levels, and mark the controls that this spans as absorbed."""
        if self.term.constants not in block.names.absorbed:
            block = categories.absorbing([self.term.constants], block)
        absorbed = tuple(dict.fromkeys([*block.names.absorbed, *self.term.dummies]))
        return replace(block, names=replace(block.names, absorbed=absorbed))

    def informative(self, data: Dataset) -> Dataset:
        """Drop what the pooled model would."""
        return self.pooled.informative(data)

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Fit the nuisances and the slopes; see `first_stage`."""
        steps, solved = LevelFit.start(fit, self.term, self.poisson).run()
        pooled = steps.fit.data.names.treatments[1:]
        lost = ~solved.regression.coef_identified[: len(pooled)]
        if lost.any() or not solved.identified.any():
            names = listing([*np.array(pooled)[lost]]) if lost.any() else "any level"
            raise IdentificationError(
                f"The data cannot show the effect of {names}: beside "
                f"{self.term.block.name}, the controls and fixed effects leave it no "
                "variation. Use coarser levels, or absorb coarser effects."
            )
        state = {field.name: getattr(steps.fit, field.name) for field in fields(fit)}
        return _Crossed(**state, steps=steps, solved=solved)

    def sample(self, fit: Any, findings: Findings) -> Sample:
        """Give the last regression's residuals, with sparse treatments."""
        found, steps = fit.solved.regression, fit.steps
        params, p = np.nan_to_num(self._params(fit)), len(self.order) - len(found.scale)
        size = fit.solved.size
        netting = found.gram_inverse[:, :p] / np.diag(found.gram_inverse)[:p]

        def rows(block: Design, left: LevelRows, index: Floats) -> Residuals:
            level = left.own[-1]
            net = left.outcome, level.slope * size[level.codes], left.dense @ netting
            netted = replace(block, targets=np.column_stack(net))
            u: Any = self.encoder.treatment_matrix(netted)
            u.eliminate_zeros()
            index = index + block.row_offsets
            mean = np.exp(index) if steps.poisson else index
            columns = {"fittedvalues": mean, "resid": block.outcome - mean}
            v, z = left.outcome + u @ params, np.empty((block.nobs, 0))
            return Residuals(v, u, z, columns=columns, **sampling(block))

        blocks = fit.data.blocks.map(rows, found.rows, fit.solved.index)
        sample = sample_of(blocks, self.names, fit.data.sizes)
        return LevelSample(**vars(sample), fit=fit)

    @property
    def n_residuals(self) -> int:
        """Count the treatment that has the slopes."""
        return 1

    def residuals(
        self, repeat: Repeat, only: int | None = None
    ) -> tuple[Blocks[Floats], Floats]:
        """Give the last regression's residuals, with its working weights."""
        fit: Any = repeat.fit
        found, size = fit.solved.regression, fit.solved.size

        def columns(left: LevelRows) -> Floats:
            level = left.own[-1]
            return np.c_[level.slope * size[level.codes], left.outcome, left.weights]

        return found.rows.map(columns), self._params(fit)

    def _params(self, fit: Any) -> Floats:
        found, params = fit.solved.regression, np.empty(len(self.order))
        slopes = np.where(fit.solved.identified, found.slopes, np.nan)
        params[self.order] = np.append(slopes, found.coef)[: len(params)]
        return params

    def persistence(self, sample: Sample) -> Scores:
        """Let the slopes' total choose the lags, and not the noisiest of many."""
        params = np.nan_to_num(self._params(sample.fit))  # type: ignore[attr-defined]

        def scores(rows: Residuals) -> Floats:
            total = summed(self.term.effects, params, rows)
            return total.treatment * total.outcome[:, None]

        return scores

    def errors(self, sample: Any) -> LevelErrors:
        """Give one repeat's errors, in the order of the effects."""
        solved, data, k = sample.fit.solved, sample.fit.data, self.term.block.width
        cov, *rest = LevelSandwich(
            solved.regression,
            solved.identified,
            len(self.order) - k,
            data.blocks,
            sample.covariance,
            data.nobs,
        ).errors()
        at = np.argsort(self.order)
        cov = cov.take(at) if isinstance(cov, Factored) else cov[np.ix_(at, at)]
        df, alone, vif = (x[at] for x in rest)
        return LevelErrors(cov, df, alone, vif)

    def solve(self, samples: Sequence[Any], misfit: bool) -> Solution:
        """Give the median over the repeats, with their spread in each variance."""
        each = np.array([self._params(sample.fit) for sample in samples])
        params, errors = np.median(each, axis=0), list(map(self.errors, samples))
        own = np.array([one.cov.diagonal() for one in errors])
        steadied = list(map(self._variances, samples, errors))
        variance = np.median(steadied + (each - params) ** 2, axis=0)
        variance[~(own > 0).all(axis=0) & (variance != 0)] = np.nan
        known = ~np.isnan(variance)
        repeat = nearest_repeat(each[:, known], params[known], variance[known])
        with np.errstate(invalid="ignore"):
            ratio = np.where(variance == 0, 1.0, variance / own[repeat])
        used, sample = errors[repeat], samples[repeat]
        cov = scaled(used.cov, np.sqrt(ratio))
        df = np.where(known, used.df, np.inf)
        conditions = LevelConditions(each[repeat], used.vif)
        none = np.empty((len(params), 0))  # no matrix of k × k is made
        estimate = Estimate(
            "first", conditions, each[repeat], none, none, none, 0.0, 0, cov
        )
        notes = self._notes(params, variance, sample)
        effects = Effects(self.names.treatments, params, cov, df, separate=True)
        return Solution("first", effects, each, repeat, estimate, notes)

    def _variances(self, sample: Any, errors: LevelErrors) -> Floats:
        """Give one repeat's variances, with those of levels of few events steadied."""
        fit, found = sample.fit, np.where(errors.alone, np.nan, errors.cov.diagonal())
        if (anchors := fit.steps.anchors) is not None and anchors.pull.any():
            at, solved = self.term.effects, fit.solved
            rest = solved.regression, solved.steps, fit.data.blocks
            found[at] = anchors.variances(found[at], *rest)
        return found

    def exposure(self, sample: Any) -> Exposure:
        """Give what a benchmark of ``sensitivity`` reads of a further fit."""
        vif = self.errors(sample).vif
        return LevelConditions(self._params(sample.fit), vif).exposure(sample)

    def _notes(
        self, params: Floats, variance: Floats, sample: Sample
    ) -> tuple[Note, ...]:
        term, names = self.term, np.array(self.names.treatments)
        unit = sample.covariance.unit

        def some(which: Bools) -> str:
            shown = listing([x.removeprefix(shared) for x in names[which]], 3)
            return f"{which.sum():,} of the {len(names):,} effects ({shown})"

        shared, notes = f"{term.treatment.name}:", []
        if (lost := np.isnan(params)).any():
            zeros = ", or too few outcomes are above zero" * self.poisson
            text = (
                f"The data cannot show {some(lost)}, which are NaN. In such a level "
                f"{term.treatment.name} never moves, or the other terms determine it"
                f"{zeros}."
            )
            if self.poisson:
                text += " get_margeff() averages over the other levels."
            notes.append(Note(text))
        fit = sample.fit  # type: ignore[attr-defined]
        separated = fit.solved.regression.identified & ~fit.solved.identified
        if fit.steps.anchors is None and separated.mean() > 0.1:
            notes.append(_SELECTED)
        if (alone := np.isnan(variance) & ~lost).any():
            remedy = (
                " Cluster by something that varies within each level, such as time."
            )
            text = (
                f"For {some(alone)}, a single {unit} decides, so the standard "
                f"error cannot be estimated and is NaN.{remedy * (unit == 'cluster')}"
            )
            notes.append(Note(text, warning=bool(alone.mean() > 0.1)))
        return tuple(notes)

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the predictor, and say how the levels were fitted."""
        crossed: Any = repeat.fit
        params, k = fit.params[self.order], self.term.block.width
        steps, solved, sample = crossed.steps, crossed.solved, repeat.sample
        slopes = params[:k] - solved.steps
        predictor, own = index_predictor(steps, solved, slopes, params[k:])
        left, level = dict(fit.left), self.term.constants
        text = f"Each level of {level} has its own constant; the learners are shared."
        if own is not None:
            text += " The controls are allowed to matter more in some levels."
        if self.poisson:
            left |= {"Family": "Poisson", "Link": "log"}
        controls = str(len(steps.controls))
        fit = replace(
            fit,
            left=tuple(left.items()),
            right=tuple((dict(fit.right) | {"No. Controls": controls}).items()),
            predictors={VARIABLES: predictor},
            link="log" if self.poisson else "identity",
        ).extended(Note(text), own_coefficients=own)
        if self.poisson:
            if (anchors := steps.anchors) is not None:
                found = solved.regression, solved.steps, self.term.effects
                fit = anchors.report(fit, *found, crossed.data.blocks)
            rest = fit, self.order, sample.covariance
            return fit.extended(
                margins=level_margins(self.pooled, steps, solved, *rest)
            )
        known = np.nan_to_num(solution.estimate.params)
        bias = revealed_bias(steps, solved, sample, repeat.findings.strongest)
        at, names = self.term.effects, self.names.treatments
        fit = replace(
            fit, retransformation=retransformation(sample, known, self.encoder)
        )
        return fit.extended(
            # As many as 20 levels are tested, so more evidence is asked for.
            *bias_warning(bias, names[at], fit.estimates.std_err[at], z=4.0),
            gaussianity=gaussianity(sample, self.encoder, known),
        )
