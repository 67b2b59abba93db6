"""What holds for every kind of moment."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

from orthoreg.moments import Cumulant, Custom, Power, Stein


def test_fit_is_near_the_effect_and_prints_no_nan(shop, fit, any_moment):
    res = fit(shop, any_moment)
    assert abs(res.params["d"] + 1.5) < 3 * res.bse["d"] < 0.6
    assert "nan" not in str(res.summary()).split()


def test_treatments_clusters_weights_and_repeats_work_together(shop, fit, any_moment):
    res = fit(shop, any_moment, two=True, cluster="store", weights="w", n_rep=3)
    assert (abs(res.params - [-1.5, 2]) < 3 * res.bse).all()
    assert (res.bse < 0.3).all()
    assert res.compare_moments().loc[res.moment, "coef"].tolist() == list(res.params)


def test_momcond_is_solved_by_the_estimate(shop, fit, any_moment):
    res = fit(shop, any_moment, weights="w", n_rep=3)
    rows = res.model.momcond(res.params)
    mean = rows.mean(axis=0)
    if len(mean) == 1:
        assert mean / rows.std() == pytest.approx(0, abs=1e-10)
    else:  # only its weighted sum is zero
        slope = res.model.momcond(res.params + 1).mean(axis=0) - mean
        size = slope @ res.weights @ slope
        assert slope @ res.weights @ mean / size == pytest.approx(0, abs=1e-10)


def test_inherited_gmm_optimiser_agrees(shop, fit, any_moment):
    res = fit(shop, any_moment, two=True)
    weights = res.weights / np.abs(res.weights).max()
    found = res.model.fitgmm(
        res.params.to_numpy() + 0.3, weights, optim_args={"disp": 0, "gtol": 1e-10}
    )
    assert found == pytest.approx(res.params.to_numpy(), abs=1e-5)


def test_saved_fit_keeps_its_moment(shop, fit, any_moment):
    res, file = fit(shop, any_moment), io.BytesIO()
    res.save(file)
    loaded = pickle.loads(file.getvalue())
    assert loaded.moment == res.moment
    assert loaded.notes == res.notes
    assert loaded.jtest() == res.jtest()
    pd.testing.assert_frame_equal(loaded.summary_frame(), res.summary_frame())
    pd.testing.assert_frame_equal(loaded.compare_moments(), res.compare_moments())
    np.testing.assert_array_equal(loaded.model.momcond([1]), res.model.momcond([1]))


@pytest.mark.filterwarnings("ignore:.*not identified, or only weakly")
@pytest.mark.parametrize(
    "build",
    [
        lambda y, d: Power(8),
        lambda y, d: Cumulant(5, by="brand"),
        lambda y, d: Power(3, {2: {"d": 0.6 * d**2, "d2": 0.65}}),
        lambda y, d: Stein(3),
        lambda y, d: Stein(by="brand"),
        lambda y, d: ["first", "kurtosis", "stein"],
        lambda y, d: lambda t, v, u: (v - u @ t)[:, None] * u,
        lambda y, d: lambda t, v, u: np.tanh((v - u @ t) / y)[:, None] * u,
        lambda y, d: Custom(
            lambda t, v, u: np.tanh((v - u @ t) / y)[:, None] * u, start=[0, 0]
        ),
    ],
    ids="power cumulant known stein by combined linear nonlinear start".split(),  # noqa: SIM905
)
def test_units_change_nothing(shop, fit, build):
    y, d = 1e-8, 1e8  # the two effects then lie 8 digits apart in size
    base = fit(shop, build(1, 1), two=True)
    res = fit(shop.assign(y2=shop.y2 * y, d=shop.d * d), build(y, d), two=True)
    assert (res.params * [d, 1] / y).tolist() == pytest.approx(list(base.params), 1e-6)
    assert res.tvalues.tolist() == pytest.approx(list(base.tvalues), 1e-6)
    assert res.jtest() == pytest.approx(base.jtest(), 1e-6)
    tests = [r.compare_moments().hausman_pvalue.tolist() for r in (res, base)]
    assert tests[0] == pytest.approx(tests[1], 1e-4)


def test_adding_an_effect_shifts_the_estimate_by_it(shop, fit, any_moment):
    base, res = (
        fit(shop, any_moment),
        fit(shop.assign(y=shop.y + 50 * shop.d), any_moment),
    )
    assert res.params["d"] - 50 == pytest.approx(base.params["d"], abs=1e-8)
    assert res.bse["d"] == pytest.approx(base.bse["d"], rel=1e-5)
