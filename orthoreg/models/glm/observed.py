"""The textbook fit's sandwich, with the observed information as statsmodels has it.

Unless the link is canonical, a row's information is w·(1 − κ·r) for its working
residual r, and only on average its working weight w.
"""

from dataclasses import replace

import numpy as np
from statsmodels.genmod.families import Family

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.design import Design
from orthoreg.linalg import inverse
from orthoreg.models.glm.family import kappa
from orthoreg.models.glm.irls import ETA, RESIDUAL, WEIGHT, U

# Keys of Design.columns: the observed information and u under it, where they differ.
_OBSERVED, _LEFT = "observed weight", "observed u"
_SUMS, _FIT = "observed sums", "observed fit"


def with_information(fit: CrossFit, family: Family) -> CrossFit:
    """Add the observed information, and u under it, unless it is the expected one."""

    def observed(block: Design) -> Design:
        c = block.columns
        ratio = 1 - kappa(family, c[ETA]) * c[RESIDUAL]
        return block.with_columns(**{_OBSERVED: c[WEIGHT] * ratio})

    def sums(block: Design) -> Floats:
        c = block.columns
        return block.row_weights @ np.c_[abs(c[_OBSERVED] - c[WEIGHT]), c[WEIGHT]]

    blocks = fit.data.blocks.map(observed).keep()
    gap, weight = blocks.reduce(sums)
    if gap < 1e-5 * weight:
        return fit
    fit = fit.with_data(replace(fit.data, blocks=blocks))
    fitted = _on_controls(fit, blocks.map(lambda b: _weight(b) * b.columns[U]))
    blocks = blocks.map(
        lambda block, x: block.with_columns(**{_LEFT: block.columns[U] - x}), fitted
    ).keep()
    return fit.with_data(replace(fit.data, blocks=blocks))


def differs(fit: CrossFit) -> bool:
    """Tell whether the rows have an observed information of their own."""
    return fit.data.blocks.reduce(lambda block: _OBSERVED in block.columns, max)


def influence(blocks: Blocks[Design]) -> Blocks[Floats]:
    """Give each row's share in the error of the θ that is in the fitted index."""
    bread = _bread(blocks)
    return blocks.map(
        lambda b: _left(b) @ bread * (b.columns[WEIGHT] * b.columns[RESIDUAL])[:, None]
    )


def projected(fit: CrossFit, slopes: Blocks[Floats]) -> Blocks[Floats]:
    """Give w·x′H⁻¹Σx·slope, for the model's terms x and their information H."""
    blocks = fit.data.blocks
    right = blocks.map(lambda b, x: _left(b).T * b.row_weights @ x, slopes).reduce(
        np.copy
    )
    coef = _bread(blocks) @ right
    return blocks.map(
        lambda b, x: (x + _left(b) @ coef) * b.columns[WEIGHT][:, None],
        _on_controls(fit, slopes),
    )


def _weight(block: Design) -> Floats:
    return block.columns.get(_OBSERVED, block.columns[WEIGHT])[:, None]


def _left(block: Design) -> Floats:
    return block.columns.get(_LEFT, block.columns[U])


def _positive(block: Design) -> Floats:
    return np.maximum(_weight(block), 1e-3 * block.columns[WEIGHT][:, None])


def _bread(blocks: Blocks[Design]) -> Floats:
    gram = blocks.reduce(lambda b: _left(b).T * b.row_weights @ (_weight(b) * _left(b)))
    return inverse(gram)[0]


def _on_controls(fit: CrossFit, sums: Blocks[Floats]) -> Blocks[Floats]:
    """Regress `sums` / weight on the controls and effects, by the observed weights.

    Least squares takes no negative weights, so rows that have one need more passes.
    """
    blocks = fit.data.blocks
    count, negative = blocks.map(
        lambda b, x: np.array([x.shape[1], (_positive(b) > _weight(b)).any()]), sums
    ).reduce(np.copy, lambda a, b: np.maximum(a, b))
    nuisance = Nuisance(
        _FIT,
        tuple(map(str, range(count))),
        ("treatment",) * count,
        target=lambda block: block.columns[_SUMS] / _positive(block),
        weight=lambda block: _positive(block)[:, 0],
        refits=False,
    )
    fitted, size = sums.map(np.zeros_like), np.inf

    def target(block: Design, sums: Floats, fitted: Floats) -> Design:
        added = (_positive(block) - _weight(block)) * fitted
        return block.with_columns(**{_SUMS: sums + added})

    for _ in range(100):
        data = replace(fit.data, blocks=blocks.map(target, sums, fitted))
        learnt = fit.with_data(data).learn(nuisance).data.blocks
        fitted = learnt.map(lambda block: block.columns[_FIT]).keep()
        if not negative:
            break
        before, size = size, fitted.reduce(lambda x: (x * x).sum(axis=0))
        if np.allclose(size, before, rtol=1e-8, atol=0):
            break
    return fitted
