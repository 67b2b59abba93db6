"""The model with a slope per level: when it is used, its solution and its report."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
from statsmodels.genmod.families import Poisson

from orthoreg._typing import Bools, Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit import categories
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.dataset import Dataset, Source
from orthoreg.crossfit.engine import VARIABLES, CrossFit
from orthoreg.crossfit.level_columns import FLEXIBLE_LEVELS
from orthoreg.crossfit.prepare import Options
from orthoreg.design import Design
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.formula.by_level import DENSE_LEVELS
from orthoreg.inference.factored import Factored
from orthoreg.inference.gmm import Estimate
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.learners import joint_traits
from orthoreg.models import fitting
from orthoreg.models.by_level.errors import Sandwich
from orthoreg.models.by_level.first_stage import LevelFit, Solved
from orthoreg.models.by_level.regression import LevelRows
from orthoreg.models.estimand import Estimand, Repeat, Solution, sample_of, sampling
from orthoreg.notes import Note, listing
from orthoreg.results import Detail, Fit
from orthoreg.results.by_level import LevelResults
from orthoreg.results.prediction import retransformation

_FEW = 3.0  # effective rows or clusters behind an effect


def fit(
    estimand: Estimand, source: Source, options: Options, moment: Any
) -> tuple[Fit, Detail, Any]:
    """Fit with a column per effect or, where that will not do, a slope per level."""
    encoder, term = source.encoder, source.encoder.level_term
    obstacle = _obstacle(estimand, options, moment) if term else "no levels"
    if encoder.by_level and term and obstacle:
        raise OrthoregError(
            f"{obstacle} is not supported with the {term.block.width:,} effects of "
            f"{term.block.name}. Leave it out, or fit at most {DENSE_LEVELS} levels at "
            "a time."
        )
    linear = joint_traits(options.learners.values()).linear
    many = term and term.block.width > FLEXIBLE_LEVELS and not linear
    if obstacle or not (encoder.by_level or many):
        try:
            columns = estimand.with_moment(moment)
            return *fitting.fit(columns, source, options), columns.results
        except IdentificationError as error:
            # The levels that the data do show can still stand.
            with suppress(OrthoregError):
                if not obstacle:
                    return _with_slopes(estimand, source, options)
            raise error from None
    return _with_slopes(estimand, source, options)


def _with_slopes(
    estimand: Estimand, source: Source, options: Options
) -> tuple[Fit, Detail, Any]:
    found, detail = fitting.fit(ByLevel(estimand, options), source, options)
    sample = Sample(*(getattr(detail.sample, field.name) for field in fields(Sample)))
    return found, replace(detail, sample=sample), LevelResults


def _obstacle(estimand: Any, options: Options, moment: Any) -> str:
    """Name an option that needs a column per effect."""
    if not isinstance(moment, str) or moment not in ("auto", "first"):
        return "A moment other than the first"
    if options.covariance.kind == "HAC":
        return 'cov_type="HAC"'
    family = getattr(estimand, "family", None)
    if family and not (isinstance(family, Poisson) and estimand.link == "log"):
        return 'A family other than "poisson"'
    return ""


@dataclass(frozen=True)
class _Crossed(CrossFit):
    steps: LevelFit | None = None
    solved: Solved | None = None


@dataclass(frozen=True)
class _Sample(Sample):
    fit: Any = None


class ByLevel(Estimand):
    """The partially linear or Poisson model `pooled`, with a slope for each level."""

    label = "OrthoGMM"
    markers = frozenset({"absorb", "offset"})

    def __init__(self, pooled: Estimand, options: Options) -> None:
        self.pooled, self.poisson = pooled, hasattr(pooled, "family")
        self.dense, self.names = not pooled.encoder.by_level, pooled.names
        self.encoder = encoder = replace(pooled.encoder, by_level=True)
        assert encoder.level_term is not None
        self.term = term = encoder.level_term
        if self.dense:
            others = np.delete(pooled.encoder.discrete, term.effects).tolist()
            self.encoder = replace(encoder, discrete=(False, *others))
        # The effects' positions, if the levels' come first.
        positions = np.arange(len(self.names.treatments))
        self.order = np.r_[positions[term.effects], np.delete(positions, term.effects)]
        cov_type, cov_kwds, _ = options.cov_arguments
        named = cov_type is not None or "use_correction" in (cov_kwds or {})
        self.jackknife = None if not named else options.covariance.jackknife

    def prepare(self, data: Dataset) -> Dataset:
        """Hold the treatment in one column, and absorb the levels."""
        if self.dense:
            data = data.map(self._one_column)
        layout, levels = self.encoder.layout, set(self.term.levels)
        names = [b.name for b in layout.dense + layout.sparse if {*b.term} <= levels]
        return self.pooled.prepare(data).map(partial(self._absorbing, names))

    def _absorbing(self, names: list[str], block: Design) -> Design:
        """Absorb the levels, and mark the controls that this spans as absorbed."""
        if self.term.constants not in block.names.absorbed:
            block = categories.absorbing([self.term.constants], block)
        absorbed = tuple(dict.fromkeys([*block.names.absorbed, *names]))
        return replace(block, names=replace(block.names, absorbed=absorbed))

    def _one_column(self, block: Design) -> Design:
        t, effects = block.treatment, self.term.effects
        columns = block.outcome, t[:, effects].sum(axis=1), np.delete(t, effects, 1)
        targets = np.asfortranarray(np.column_stack(columns))
        return replace(block, names=self.encoder.design_names, targets=targets)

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
        size = fit.solved.identified / np.where(found.scale > 0, found.scale, 1.0)

        def rows(block: Design, left: LevelRows, index: Floats) -> Residuals:
            level = left.own[-1]
            net = left.outcome, level.slope * size[level.codes], left.dense[:, :p]
            netted = replace(block, targets=np.column_stack(net))
            u: Any = self.encoder.treatment_matrix(netted)
            u.eliminate_zeros()
            index = index + (0.0 if block.offset is None else block.offset)
            mean = np.exp(index) if steps.poisson else index
            columns = {"fittedvalues": mean, "resid": block.outcome - mean}
            v, z = left.outcome + u @ params, np.empty((block.nobs, 0))
            return Residuals(v, u, z, columns=columns, **sampling(block))

        blocks = fit.data.blocks.map(rows, found.rows, fit.solved.index)
        sample = sample_of(blocks, self.names, fit.data.sizes)
        return _Sample(**vars(sample), fit=fit)

    def residuals(self, repeat: Repeat) -> tuple[Blocks[Floats], Floats]:
        """Give the last regression's residuals, with its working weights."""
        fit: Any = repeat.fit
        found = fit.solved.regression
        size = fit.solved.identified / np.where(found.scale > 0, found.scale, 1.0)

        def columns(left: LevelRows) -> Floats:
            level = left.own[-1]
            return np.c_[level.slope * size[level.codes], left.outcome, left.weights]

        return found.rows.map(columns), self._params(fit)

    def _params(self, fit: Any) -> Floats:
        found, params = fit.solved.regression, np.empty(len(self.order))
        slopes = np.where(fit.solved.identified, found.slopes, np.nan)
        params[self.order] = np.append(slopes, found.coef)[: len(params)]
        return params

    def _jackknifed(self, fit: CrossFit) -> bool:
        """A level has few rows, so unless told otherwise allow for their leverage."""
        return fit.split.layout.k > 1 if self.jackknife is None else self.jackknife

    def solve(self, samples: Sequence[Any], misfit: bool) -> Solution:
        """Give the median over the repeats, and its factored covariance."""
        each = np.array([self._params(sample.fit) for sample in samples])
        params, covs = np.median(each, axis=0), []
        for sample in samples:
            found, data = sample.fit.solved.regression, sample.fit.data
            pooled = len(params) - len(found.scale)
            how = sample.covariance, data.nobs, self._jackknifed(sample.fit)
            sandwich = Sandwich(found, data.blocks, pooled, *how)
            covs.append(sandwich.cov().take(np.argsort(self.order)))
        own = np.array([one.diagonal() for one in covs])
        variance = np.median(own + (each - params) ** 2, axis=0)
        if self.poisson and self._jackknifed(first := samples[0].fit):
            least, at = first.steps.least_variance(first.solved), self.term.effects
            variance[at] = np.maximum(variance[at], least)
        variance[~(own > 0).all(axis=0) & (variance != 0)] = np.nan
        with np.errstate(invalid="ignore"):
            distance = np.nansum((each - params) ** 2 / variance, axis=1)
            repeat = int(np.argmax(distance <= distance.min() * (1 + 1e-6)))
            ratio = np.where(variance == 0, 1.0, variance / own[repeat])
        cov: Any = covs[repeat].scaled(np.sqrt(ratio))
        none: Any = np.empty((len(params), 0))
        estimate = Estimate("first", none, each[repeat], none, none, none, 0.0, 0, cov)
        notes = self._notes(params, cov, samples[repeat])
        return Solution("first", params, cov, each, repeat, estimate, notes)

    def _notes(self, params: Floats, cov: Factored, sample: Sample) -> tuple[Note, ...]:
        term, names = self.term, np.array(self.names.treatments)
        unit = "cluster" if sample.covariance.n_clusters else "row"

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
            notes.append(Note(text))
        if (alone := np.isnan(cov.own) & ~lost).any():
            remedy = (
                " Cluster by something that varies within each level, such as time."
            )
            text = (
                f"For {some(alone)}, a single {unit} decides, so the standard "
                f"error cannot be estimated and is NaN.{remedy * (unit != 'row')}"
            )
            notes.append(Note(text, warning=bool(alone.mean() > 0.1)))
        if (few := (cov.df < _FEW) & ~np.isnan(cov.own)).any():
            text = (
                f"For {some(few)}, fewer than {_FEW:.0f} {unit}s hold most of the "
                "information, so the interval may be far too narrow."
            )
            notes.append(Note(text, warning=bool(few.mean() > 0.25)))
        return tuple(notes)

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the predictor, and say how the levels were fitted."""
        crossed: Any = repeat.fit
        params, k = solution.params[self.order], self.term.block.width
        predictor = crossed.steps.predictor(crossed.solved, params[:k], params[k:])
        left, level = dict(fit.left), self.term.constants
        text = f"Each level of {level} has its own constant; the learners are shared."
        if crossed.steps.differ:
            text += " The controls are allowed to matter more in some levels."
        if self._jackknifed(crossed):
            name = ("HC3", "CR3", "cluster")[len(repeat.sample.covariance.n_clusters)]
            said = fit.cov_kwds["description"]
            how = re.sub(r" \((HC1|CR3 jackknife)\)", "", said)
            how += f", allowing for leverage within each level ({name})"
            notes = (Note(f"{how}."), *(x for x in fit.notes if x.text != f"{said}."))
            keywords = fit.cov_kwds | {"description": how}
            fit = replace(fit, cov_type=name, cov_kwds=keywords, notes=notes)
        left |= {"Covariance Type": fit.cov_type}
        if self.poisson:
            left |= {"Family": "Poisson", "Link": "log"}
        controls = str(len(crossed.steps.controls))
        fit = replace(
            fit,
            left=tuple(left.items()),
            right=tuple((dict(fit.right) | {"No. Controls": controls}).items()),
            encoder=self.encoder,
            predictors={VARIABLES: predictor},
            link="log" if self.poisson else "identity",
        ).extended(Note(text))
        if self.poisson:
            return fit
        known = np.nan_to_num(solution.estimate.params)
        smearing = retransformation(repeat.sample, known, self.encoder)
        return replace(fit, retransformation=smearing)
