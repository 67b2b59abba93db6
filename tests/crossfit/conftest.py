import numpy as np
import pandas as pd
import pytest

from orthoreg.design import ControlTerm, Design, Factor, Names


def _factors(columns):
    return tuple(
        Factor(name, codes, pd.Index(levels))
        for name, values in (columns or {}).items()
        for codes, levels in [pd.factorize(np.asarray(values), sort=True)]
    )


def make_design(
    y, d, x, *, z=None, sparse=None, weights=None, clusters=None, absorb=None, cats=None
):
    """Build a design from arrays. `cats` become dummies after the columns of x."""
    n = len(y)
    d = np.reshape(d, (n, -1)).astype(float)
    z = np.empty((n, 0)) if z is None else np.reshape(z, (n, -1))
    blocks, terms, categories = [x], [], _factors(cats)
    for factor in categories:
        start = sum(block.shape[1] for block in blocks)
        blocks.append(factor.codes[:, None] == np.arange(1, len(factor.levels)))
        terms.append(ControlTerm(factor.name, (), start, start + blocks[-1].shape[1]))
    dense = np.asfortranarray(np.hstack(blocks), dtype=float)
    p = dense.shape[1] + (0 if sparse is None else sparse.shape[1])
    names = Names(
        "y",
        tuple(f"d{j}" for j in range(d.shape[1])),
        tuple(f"z{j}" for j in range(z.shape[1])),
        tuple(f"x{j}" for j in range(p)),
        tuple(terms),
        tuple(absorb or ()),
        discrete=tuple(len(np.unique(column)) == 2 for column in d.T),
    )
    return Design(
        names,
        np.asfortranarray(np.column_stack([y, d, z])),
        dense,
        sparse,
        pd.RangeIndex(n),
        np.arange(n),
        n,
        weights=weights,
        clusters=_factors(clusters),
        absorbed=_factors(absorb),
        categories=categories,
        absorbable=frozenset(cats or ()),
    )


@pytest.fixture
def build():
    return make_design


@pytest.fixture
def data():
    """Outcome, treatment and five controls on 300 rows; the effect is -1.5."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5))
    d = 0.8 * x[:, 0] + 0.5 * x[:, 1] + rng.normal(size=300)
    return -1.5 * d + 2 * x[:, 0] - x[:, 2] + rng.normal(size=300), d, x


@pytest.fixture
def slope():
    """Give a function from a first stage to its first-order estimate."""

    def estimate(stage):
        outcome, treatment = stage.repeats[0].residuals.T[:2]
        return outcome @ treatment / (treatment @ treatment)

    return estimate
