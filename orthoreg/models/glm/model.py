"""The generalised partially linear model: its iteration, its score and its report."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from statsmodels.genmod.families import Family, Gaussian, links

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.checks import variation_notes
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES, CrossFit
from orthoreg.crossfit.folds import Split
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.sample import Residuals
from orthoreg.learners import LASSO, joint_traits
from orthoreg.learners.families import check_outcome, read_family
from orthoreg.models import correction
from orthoreg.models.estimand import Estimand, Repeat, Solution, sampling
from orthoreg.models.glm import incidental, margins, observed, separation
from orthoreg.models.glm.family import check_offset
from orthoreg.models.glm.irls import ETA, WEIGHT, FittedIndex, IndexFit
from orthoreg.models.glm.margins import IndexErrors
from orthoreg.models.glm.results import FamilyResults
from orthoreg.models.plr.model import PartiallyLinear
from orthoreg.models.plr.moments import First
from orthoreg.newton import NewtonStep, newton
from orthoreg.notes import Note, listing
from orthoreg.results import Fit, support
from orthoreg.results.mean import link_name

# Changes in the index at which to stop. Newton's next would be about their square.
_EXACT, _LINEAR, _FLEXIBLE, _SOLVED = 1e-5, 0.03, 0.1, 1e-7
_LINEAR_STEPS, _FLEXIBLE_STEPS, _SOLVING_STEPS = 40, 4, 60
_JACKKNIFED = 200_000  # clusters × effects², up to which the jackknife is quick


def estimand_for(family: Any) -> Estimand:
    """Give the model that ``plr``'s `family` asks for."""
    family = read_family(family)
    if isinstance(family, Gaussian) and isinstance(family.link, links.Identity):
        return PartiallyLinear()
    return Generalised(family)


class Generalised(Estimand):
    """E[Y | T, X] = μ(θ′T + g(X) + effects + offset), by the orthogonalized score.

    With the working weights w, and u = T − E[wT | X] / E[w | X], the score is
    u·w·(Y − μ) / μ′. For a canonical link that is u·(Y − μ). Only the mean need be
    right, since the errors are a sandwich.
    """

    label = "OrthoGMM"
    markers = frozenset({"absorb", "offset"})
    results = FamilyResults
    moment = First()

    def __init__(self, family: Family) -> None:
        self.family, self.link = family, link_name(family.link)

    def bind(self, encoder: Encoder) -> Self:
        """Refuse instruments."""
        if encoder.names.instruments:
            raise OrthoregError(
                f"Instruments are not supported with the {type(self.family).__name__} "
                "family. Remove instrument(), or leave out family= for a linear model."
            )
        return super().bind(encoder)

    def prepare(self, data: Dataset) -> Dataset:
        """Check the outcome's range and the offset's."""
        family, name = self.family, data.names.outcome
        checked = data.blocks.map(lambda b: check_outcome(family, b.outcome, name))
        checked.reduce(lambda _: 0)  # Dask is lazy
        check_offset(data, family)
        self.given = margins.dilution(data, family)
        return data

    def informative(self, data: Dataset) -> Dataset:
        """Drop the absorbed levels that have one outcome only."""
        return separation.without_constant_levels(data, self.family)

    def default_cov_type(self, split: Split) -> str | None:
        """Prefer the cluster jackknife, except for the textbook estimator.

        The working weights give a few clusters much leverage, and the plain sandwich
        is then too small.
        """
        ways, k = split.data.template.clusters, len(self.names.treatments)
        small = len(ways) == 1 and len(ways[0].levels) * k * k <= _JACKKNIFED
        return "CR3" if small and split.layout.k > 1 else None

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Learn g and γ by reweighted least squares, then solve the score."""
        if (outcome := fit.learners["outcome"]).traits.classifier:
            raise OrthoregError(
                f"{outcome.name} is a classifier. With family=, the outcome's learner "
                "fits the index, such as the log odds, which is a number. Give it a "
                'regressor, or use learner="auto".'
            )
        notes = separation.check_columns(fit.data, self.family)
        notes += separation.few_events(fit, self.family)
        family, remarks = incidental.equations(fit, self.family)
        state, convergence = fit_index(fit, family)
        return self._finish(state, notes + remarks + convergence)

    def _finish(self, state: IndexFit, notes: tuple[Note, ...]) -> CrossFit:
        """Keep what the score reads, and the predictor of the index."""
        blocks, remarks = incidental.scores(state)

        def finished(block: Design) -> Design:
            return block.with_columns(
                mean=state.family.link.inverse(block.columns[ETA])
            )

        def errors(block: Design, sums: Floats) -> Floats:
            y, own = block.outcome, block.row_weights
            mean = own @ y / (own.sum() or 1.0)
            squares = [own @ (y - x) ** 2 for x in (mean, block.columns["mean"])]
            return np.column_stack([[own.sum(), mean, *squares], sums[:, 1:]])

        blocks = blocks.map(finished).keep()
        fit = state.fit.with_data(replace(state.fit.data, blocks=blocks))
        if fit.split.layout.k == 1:
            fit = observed.with_information(fit, state.family)
        last = fit.fitted[VARIABLES]
        refit = last.refit and replace(last.refit, steady=False)
        if refit and state.inflated and not (refit.span or refit.gain):
            refit = None
        if refit and refit.change:
            refit = replace(refit, change=state.in_sample(refit.change))
        whole = FittedIndex(
            state.predictor(),
            (state.label, *last.labels[1:]),
            blocks.map(errors, last.sums),
            (*notes, *remarks, *last.notes),
            state.params,
            refit=refit,
        )
        return replace(fit, fitted={VARIABLES: whole})

    def score_rows(self, block: Design) -> Residuals:
        """Write the score as w·u·(v − θ′u), which is exact at the estimate.

        So the partially linear model's covariances all apply.
        """
        v, u, w = (block.columns[key] for key in incidental.SCORE)
        rows = Residuals(
            v,
            u,
            u[:, :0],
            columns={"mean": block.columns["mean"]},
            absorbed=tuple(f.codes for f in block.absorbed if f.slope is None),
            **sampling(block),
        )
        return replace(rows, weights=w * block.row_weights)

    def corrected(self, repeat: Repeat) -> Repeat:
        """Take u in sample and balance it, by one Newton step in θ."""
        refit = repeat.fit.fitted[VARIABLES].refit
        if refit is None:
            return repeat
        sample, found = correction.partially_linear(repeat.sample, refit)
        return replace(repeat, sample=sample, correction=found)

    def residuals(
        self, repeat: Repeat, only: int | None = None
    ) -> tuple[Blocks[Floats], Floats]:
        """Weigh e by w / (w + w̄), where w̄ is the working weights' geometric mean.

        Under w itself, the few groups with the largest means would hide what the
        others share. Any weights leave e a mean of zero, but u needs w.
        """
        data, (rows, params) = repeat.fit.data, super().residuals(repeat, only)
        count, total = data.blocks.reduce(
            lambda b: b.row_weights @ np.c_[np.ones(b.nobs), np.log(b.columns[WEIGHT])]
        )

        def scores(block: Design, x: Floats) -> Floats:
            w = x[:, 2] / block.row_weights
            return x[:, :2] * np.c_[w, w / (w + np.exp(total / count))]

        left = data.blocks.map(scores, rows)
        if data.template.absorbed:  # the test expects a sum of zero in each level
            left = Absorber.of(data, np.empty(0, dtype=int)).demean(left)
        return data.blocks.map(
            lambda block, x: np.c_[x, block.row_weights], left
        ), params

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the family, and the marginal effects."""
        sample, index = repeat.sample, IndexErrors(repeat, solution, fit.effects)
        fit = support.with_residuals(fit, sample)
        if observed.differs(repeat.fit) and not sample.covariance.jackknife:
            fit = fit.with_effects(replace(fit.estimates, cov=index.effects.cov))
        found = margins.average_effects(
            self.encoder,
            self.family,
            repeat.fit.data,
            self.given,
            fit.params,
            index.average,
            index.effects.params,
        )
        inflated = not np.allclose(index.effects.params, fit.params, 1e-4, 0)
        found["inflated"] = replace(index.effects, influence=None) if inflated else None
        # The working weights can be small just where a treatment varies.
        squares = sample.total(lambda rows: rows.counts @ rows.treatment**2)
        left = np.append(0.0, squares / sample.nobs)
        fit = fit.extended(
            Note(
                f"The effects are on the scale of the {self.link} link. For the "
                "outcome's own, see get_margeff(). In the first stage's table, the "
                "outcome is predicted by the whole model, and the treatments have the "
                "working weights."
            ),
            *variation_notes(sample.names, repeat.findings, left),
            margins=found,
        )
        model, _, *rest = fit.left
        family = ("Family", type(self.family).__name__), ("Link", self.link)
        return replace(fit, left=(model, *family, *rest), link=self.link)


def fit_index(fit: CrossFit, family: Family) -> tuple[IndexFit, tuple[Note, ...]]:
    """Run a linear pilot, then a few steps of a flexible learner; solve the score."""
    linear = joint_traits(fit.learners.values()).linear
    pilot = None if linear else LASSO
    tolerance = _EXACT if fit.split.layout.k == 1 else _LINEAR

    def pilot_step(state: IndexFit) -> NewtonStep[IndexFit] | None:
        settled = state.moved < tolerance and state.moved_by_params < 0.5
        return None if settled else NewtonStep(lambda _: state.learn(pilot))

    def flexible_step(state: IndexFit) -> NewtonStep[IndexFit]:
        learnt = state.learn()
        solved = learnt.solve(_FLEXIBLE, 1)[0]
        return NewtonStep(lambda _: solved, max(learnt.moved, solved.moved) < _FLEXIBLE)

    # The first step's weights come from the outcomes, so its size tells nothing.
    state = replace(IndexFit.start(fit, family).learn(pilot), moved=np.inf)
    state, settled = newton(state, pilot_step, _LINEAR_STEPS)
    if not linear:
        state = newton(state, flexible_step, _FLEXIBLE_STEPS)[0]
    state, solved = state.solve(_SOLVED, _SOLVING_STEPS)
    if state.blocks.reduce(lambda b: state.bounds.is_left(b.columns[ETA]), max):
        raise DataError(
            f"The fit did not converge: with the {type(family.link).__name__.lower()} "
            "link, the means of some rows leave the family's range. Use the log or "
            "logit link."
        )
    notes = separation.check_fit(state)
    # The slope of a control that separates may go on growing, without harm.
    if not (solved or max(state.moved, state.moved_by_params) < 1e-3):
        raise DataError(
            "The fit did not converge: the effect of "
            f"{listing(fit.data.names.treatments)} was still moving. Look for extreme "
            "values, and for terms that predict the outcome perfectly."
        )
    if not settled:
        text = (
            f"The first stage did not converge in {_LINEAR_STEPS} steps, so the "
            "estimate may be wrong. Look for extreme values of the controls, or use "
            'learner="lasso".'
        )
        notes += (Note(text, warning=True),)
    return state, notes
