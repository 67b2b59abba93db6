"""Keep absorbed effects with few rows each from biasing the estimate.

The noise in a level's effect does not average out of a nonlinear score: this is the
incidental parameter problem. Poisson's equations are free of it, and so is the
conditional logit. Elsewhere its leading term is subtracted, if that leaves little.
"""

import numpy as np
from statsmodels.genmod.families import Binomial, Family, Poisson, links

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.models.glm import conditional
from orthoreg.models.glm.family import kappa, second_derivative
from orthoreg.models.glm.irls import (
    ETA,
    RESIDUAL,
    WEIGHT,
    IndexFit,
    U,
    sampling_weights,
    weights,
)
from orthoreg.models.glm.separation import dispersion, events
from orthoreg.notes import Note, listing

# Keys of Design.columns: the score is w·u·(v − θ′u).
SCORE = ("score v", "score u", "score w")
_NEGLIGIBLE, _TOLERATED = 0.1, 0.3  # biases, in standard errors
_MANY_EVENTS = 50  # to a level: the correction is then as good as exact, and quicker


def equations(fit: CrossFit, family: Family) -> tuple[Family, tuple[Note, ...]]:
    """Take Poisson's equations for a log link, if there are many absorbed levels.

    The mean is the same. Another family's bias is about levels / √rows standard errors.
    """
    data = fit.data
    if isinstance(family, Poisson) or not isinstance(family.link, links.Log):
        return family, ()
    levels = sum(map(np.count_nonzero, data.level_counts(lambda b: b.absorbed)))
    if fit.split.layout.k == 1 or levels < _TOLERATED * np.sqrt(data.nobs):
        return family, ()
    if data.blocks.reduce(lambda block: (block.outcome < 0).any(), max):
        return family, ()
    text = (
        f"With {levels:,} absorbed levels, the same mean is fitted by Poisson's "
        f"equations. The {type(family).__name__} family's are biased unless its "
        "variance is right."
    )
    return Poisson(), (Note(text),)


def scores(state: IndexFit) -> tuple[Blocks[Design], tuple[Note, ...]]:
    """Give the rows the columns of a score that is free of the bias, or refuse."""
    family, params, data = state.family, state.params, state.fit.data

    def plain(block: Design) -> Design:
        u, r, w = (block.columns[key] for key in (U, RESIDUAL, WEIGHT))
        return _with_score(block, (u @ params + r, u, w))

    blocks, factors = state.blocks.map(plain), list(range(len(data.template.absorbed)))
    if not state.inflated:
        return blocks, ()
    yes_no = isinstance(family, Binomial) and data.blocks.reduce(_is_yes_no, min)
    terms = _bias_terms(state, yes_no)
    errors, left = _size(state, terms, factors, yes_no)
    fact = f"The levels of {listing(data.names.absorbed)} have few rows or events each"
    if state.fit.split.layout.k == 1:
        text = (
            f"{fact}, which biases this textbook fit by about {errors:.1f} standard "
            "errors. The default fit, with several folds, allows for that."
        )
        return blocks, (Note(text, warning=True),) * bool(errors > 0.5)
    text = f"{fact}. The bias from that was corrected." * bool(errors > _NEGLIGIBLE)
    remedies = 'family="poisson" for an effect on the log of the mean'
    if yes_no and (finest := _to_condition_on(data, family)) is not None:
        rest = [j for j in factors if j != finest]
        rest_left = _size(state, terms, rest, yes_no)[1]
        if rest_left <= _TOLERATED and type(family.link) is links.Logit:
            blocks = blocks.map(_with_score, conditional.solve(state, finest))
            factors, left = rest, rest_left
            text = (
                "The logit is conditional on the number of events in each level of "
                f"{data.names.absorbed[finest]}, whose effects would otherwise bias it."
            )
        elif rest_left <= _TOLERATED:
            remedies = f'family="binomial" for a conditional logit, {remedies}'
    if left > _TOLERATED:
        raise DataError(
            f"{fact}, which biases this family's estimate by more than can be "
            f"corrected. Use {remedies}, or no family= for one on the mean itself."
        )

    def corrected(block: Design, terms: Floats) -> Design:
        v = block.columns[SCORE[0]] - terms[:, factors].sum(axis=1)
        return block.with_columns(**{SCORE[0]: v})

    return blocks.map(corrected, terms), (Note(text),) * bool(text)


def _with_score(block: Design, found: tuple[Floats, ...]) -> Design:
    return block.with_columns(**dict(zip(SCORE, found, strict=True)))


def _is_yes_no(block: Design) -> bool:
    return bool(np.isin(block.outcome, (0, 1)).all())


def _to_condition_on(data: Dataset, family: Family) -> int | None:
    """Find the finest factor, if its levels are small and each has one weight."""
    counts = map(np.count_nonzero, data.level_counts(lambda block: block.absorbed))
    pairs = enumerate(zip(counts, data.template.absorbed, strict=True))
    levels, j = max(((n, j) for j, (n, f) in pairs if f.slope is None), default=(0, 0))
    enough = _NEGLIGIBLE * np.sqrt(data.nobs), events(data, family) / _MANY_EVENTS
    if levels <= max(enough):
        return None

    def moments(block: Design) -> Floats:
        way, powers = block.absorbed[j], sampling_weights(block) ** np.c_[:3]
        return np.array([np.bincount(way.codes, x, len(way.levels)) for x in powers])

    count, total, squares = data.blocks.reduce(moments)
    return j if np.allclose(count * squares, total**2, 1e-9, 0) else None


def _bias_terms(state: IndexFit, yes_no: bool) -> Blocks[Floats]:
    """Give the bias in each row's working residual r, with a column per factor.

    With W the weight of a level, s² the variance of its effect, and κ the slope in
    the index of log(μ′ / Var(μ)), it is κ·w·r²/W − (κ + μ″/2μ′)·s² (Hahn and Newey
    2004). A yes/no outcome's variance is known, so r² is replaced by its mean there
    (Fernández-Val and Weidner 2016).
    """
    family = state.family

    def squares(block: Design) -> Floats:
        """Give w·r² for one of the rows that each stands for."""
        c, own = block.columns, sampling_weights(block)
        return own if yes_no else own * c[WEIGHT] * c[RESIDUAL] ** 2

    def sums(block: Design) -> list[Floats]:
        w, found = weights(block), []
        for f in block.absorbed:
            own = sampling_weights(block) * block.columns[WEIGHT] * _squared(f)
            each = (w * _squared(f) * x for x in (1.0, squares(block), own))
            found.append(
                np.array([np.bincount(f.codes, x, len(f.levels)) for x in each])
            )
        return found

    totals = state.blocks.reduce(sums, add_each)

    def terms(block: Design) -> Floats:
        link, eta = family.link, block.columns[ETA]
        bend = second_derivative(link, eta) / link.inverse_deriv(eta)
        k, found = kappa(family, eta), []
        for factor, (weight, noise, leverage) in zip(
            block.absorbed, totals, strict=True
        ):
            share = (weight > 0) / np.where(weight > 0, weight, 1.0)
            own = k * squares(block) * share[factor.codes]
            shared = (k + bend / 2) * (noise * share**2)[factor.codes]
            # Fitting a level's effect takes this share from its squared residuals.
            lost = np.minimum(leverage * share**2, 0.5)[factor.codes] * (not yes_no)
            found.append((own - shared) * _squared(factor) / (1 - lost))
        return np.column_stack(found)

    return state.blocks.map(terms).keep()


def _squared(factor: Factor) -> Floats | float:
    return 1.0 if factor.slope is None else factor.slope**2


def _size(
    state: IndexFit, terms: Blocks[Floats], factors: list[int], yes_no: bool
) -> tuple[float, float]:
    """Give the bias from some factors, and what its correction leaves, in errors."""
    data = state.fit.data
    both = state.blocks.map(
        lambda b, x: np.column_stack([x[:, factors].sum(axis=1), b.columns[U]]), terms
    )
    gram = state.blocks.reduce(lambda b: b.columns[U].T * weights(b) @ b.columns[U])
    bias, effect = (
        np.sqrt(x @ gram @ x / dispersion(state) / len(x))
        for x in (state.regress(both), state.params)
    )
    if yes_no:  # the bias is in proportion to the effect
        return bias, bias * (bias / (effect + 1e-300)) ** 2
    counts = data.level_counts(lambda block: block.absorbed)
    levels = sum(np.count_nonzero(counts[j]) for j in factors)
    # A share's variance is bounded, so its few residuals tell more of it.
    size = 0.5 if isinstance(state.family, Binomial) else 2.0
    return bias, bias * size * levels / data.nobs
