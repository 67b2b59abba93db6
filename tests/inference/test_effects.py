"""Effects, their maps, and Bell and McCaffrey's degrees of freedom."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

import orthoreg
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.effects import Effects
from orthoreg.inference.projection import project
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score, ScoreRows


def solved(score, *names):
    rows, n = InMemory(ScoreRows(scores=(score,))), len(score.b)
    return project(Sample(rows, Names("y", names), n, n, Covariance()))


def test_a_projection_on_groups_is_a_regression_on_their_products(frame):
    frame["g"] = frame.index % 3
    u, v, h = frame.d.to_numpy(), frame.y.to_numpy(), np.eye(3)[frame.g]
    found = solved(Score(u * u, u * v, h, riesz=u), *"abc")
    peer = smf.ols("y ~ 0 + d:C(g)", frame).fit(cov_type="HC0")
    assert_allclose(found.params, peer.params)
    assert_allclose(found.cov, peer.cov_params(), atol=1e-15)
    gap, test = found.map(np.array([[1.0, -1, 0]])), peer.t_test([1, -1, 0])
    assert_allclose([gap.params, gap.std_err], [test.effect, test.sd[0]])


def test_the_ratio_of_two_stacked_means_is_the_score_of_their_ratio(frame):
    orders, visits = (np.exp(frame[x].to_numpy() / 4) for x in ("y", "d"))
    means = Effects.stack(solved(Score(1, orders), "a"), solved(Score(1, visits), "b"))
    assert_allclose(means.cov, np.cov(orders, visits, ddof=0) / len(frame))
    found, expected = (
        means.ratio(*np.eye(2)[:, None]),
        solved(Score(visits, orders), "c"),
    )
    assert_allclose([found.params, found.std_err], [expected.params, expected.std_err])


def test_an_unknown_effect_spreads_only_to_the_maps_that_read_it():
    cov = np.array([[4, np.nan], [np.nan, np.nan]])
    effects = Effects(("a", "b"), np.array([1, np.nan]), cov, np.array([7.0, 1.0]))
    table = effects.table(np.array([[2.0, 0], [1, 1]]), 0.05)
    half = 4 * stats.t.isf(0.025, 7)
    assert_allclose(table, [[2, 4, 2 - half, 2 + half], [np.nan] * 4])


def bell_mccaffrey(x, clusters):
    """Give CR2's degrees of freedom for x[:, 0], as in Imbens and Kolesár (2016)."""
    moves, maker = np.linalg.pinv(x)[0], np.eye(len(x)) - x @ np.linalg.pinv(x)
    columns = []
    for own in clusters == np.unique(clusters)[:, None]:
        adjust = np.linalg.inv(linalg.sqrtm(maker[np.ix_(own, own)]))
        columns.append(maker[:, own] @ adjust @ moves[own])
    values = np.linalg.eigvalsh(np.inner(columns, columns))
    return values.sum() ** 2 / (values**2).sum()


@pytest.mark.parametrize("treated", [3, 6, 12])
@pytest.mark.parametrize("model", [orthoreg.irm, orthoreg.plr])
def test_degrees_of_freedom_are_those_of_the_matrix_formula(model, treated):
    rng = np.random.default_rng(treated)
    g = np.repeat(np.arange(24), rng.integers(5, 25, 24))
    data = pd.DataFrame({"g": g, "d": 1 * (g < treated), "y": rng.normal(size=len(g))})
    options = {"learner": "ols", "folds": np.arange(24)[g] % 3, "cov_type": "CR3"}
    found = model("y ~ treat(d)", data, cluster="g").fit(**options).df["d"]
    expected = bell_mccaffrey(np.c_[data.d, np.ones(len(g))], g)
    # plr takes the constant for known, as it does the other controls.
    assert found == pytest.approx(expected, rel=1e-8 if model is orthoreg.irm else 0.2)


def test_degrees_of_freedom_rise_with_the_clusters_without_a_jump(frame):
    def critical(count):
        model = orthoreg.plr(
            "y ~ treat(d) + nuisance(x1)", frame, cluster=frame.index % count
        )
        fit = model.fit(learner="ols")
        return stats.t.isf(0.025, fit.df["d"])

    values = np.array([critical(count) for count in (28, 29, 30, 31, 59, 60, 61)])
    assert (np.abs(np.diff(values)[[0, 1, 2, 4, 5]]) < 0.02).all()
    assert values[0] > values[-1] > 1.96


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_array])
def test_one_sparse_row_gives_what_a_dense_one_does(kind, separate):
    numbers = np.arange(3.0), np.eye(3), np.array([4.0, 9, 30])
    effects, row = Effects(tuple("abc"), *numbers, separate=separate), np.ones((1, 3))
    assert_allclose(effects.table(kind(row), 0.05), effects.table(row, 0.05))
