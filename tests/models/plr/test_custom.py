import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from orthoreg import DataError, IdentificationError, OrthoregError, OrthoregWarning
from orthoreg.moments import Custom


def partialling(params, v, u):
    return (v - u @ params)[:, None] * u


def test_partialling_out_by_hand_is_first_order(shop, fit):
    own, first = (
        fit(shop, m, two=True, cluster="store") for m in (partialling, "first")
    )
    assert own.moment == "custom"
    pd.testing.assert_frame_equal(own.summary_frame(), first.summary_frame())
    assert any("orthogonality_order" in note for note in own.notes)


def test_linear_function_gets_a_robust_set(shop, fit):
    own, first = (fit(shop, m).robust_conf_int() for m in (partialling, "first"))
    pd.testing.assert_frame_equal(own, first)


def test_nonlinear_moment_has_its_root_and_its_sandwich(shop, fit):
    res = fit(shop, lambda params, v, u: np.tanh(v - u @ params) * u[:, 0])
    v, u = res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()[:, 0]
    root = optimize.brentq(lambda theta: np.tanh(v - theta * u) @ u, -9, 9)
    score = np.tanh(v - root * u)
    std_err = np.sqrt(score**2 @ u**2) / ((1 - score**2) @ u**2)
    assert res.params["d"] == pytest.approx(root, rel=1e-9)
    assert res.bse["d"] == pytest.approx(std_err, rel=1e-6)


@pytest.mark.parametrize("start", [0.0, 1e-12, 2.0])
def test_transformed_parameter_follows_the_delta_method(shop, fit, start):
    logged = Custom(
        lambda params, v, u: partialling(-np.exp(params), v, u), start=start
    )
    res, first = fit(shop, logged), fit(shop, "first")
    assert res.params["d"] == pytest.approx(np.log(-first.params["d"]))
    assert res.bse["d"] == pytest.approx(first.bse["d"] / -first.params["d"])


def test_start_chooses_among_roots(shop, fit):
    def squared(params, v, u):
        return partialling(-(params**2), v, u)

    low, high = (fit(shop, Custom(squared, start=s)).params["d"] for s in (-1, 1))
    assert low == pytest.approx(-high)
    assert high == pytest.approx(np.sqrt(1.5), abs=0.05)


def test_extra_nonlinear_equations_get_a_j_test(shop, fit):
    def two(params, v, u):
        error = v - u @ params
        return np.column_stack([error, np.tanh(error)]) * u

    def bounded(params, v, u):
        return two(params, v, u)[:, 1]

    res, listed = fit(shop, two), fit(shop, ["first", bounded])
    assert res.jtest()[2] == 1
    assert res.jtest() == pytest.approx(listed.jtest(), rel=1e-6)
    assert res.params["d"] == pytest.approx(listed.params["d"])


def test_moment_that_is_linear_only_near_the_estimate_is_not_taken_as_linear(shop, fit):
    def huber(params, v, u):
        return np.clip(v - u @ params, -50, 50) * u[:, 0]

    with pytest.raises(OrthoregError, match="linear in the effects"):
        fit(shop, huber).robust_conf_int()


def test_a_kink_is_smooth_enough(shop, fit):
    res = fit(shop, lambda params, v, u: np.clip(v - u @ params, -1, 1) * u[:, 0])
    assert 1 < res.bse["d"] / fit(shop, "first").bse["d"] < 1.15


def test_a_jump_is_refused_alone_and_warned_of_in_a_combination(shop, fit):
    def median(params, v, u):
        return np.sign(v - u @ params) * u[:, 0]

    with pytest.raises(IdentificationError, match="smooth"):
        fit(shop, median)
    with pytest.warns(OrthoregWarning) as caught:
        fit(shop, ["first", median])
    assert any("jumps or bends" in str(warning.message) for warning in caught)


def test_function_that_writes_to_its_arguments_spoils_nothing(shop, fit):
    def careless(params, v, u):
        v -= u @ params
        u *= v[:, None]
        return u

    own, first = fit(shop, careless), fit(shop, "first")
    pd.testing.assert_series_equal(own.resid_outcome, first.resid_outcome)
    assert own.params["d"] == pytest.approx(first.params["d"])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda t, v, u: (v - u @ t) * u, OrthoregError, r"shape \(7, 7\)"),
        (lambda t, v, u: np.mean(v), OrthoregError, "gave shape"),
        (lambda t, v, u: None, OrthoregError, "gave shape"),
        (lambda t, v: v, OrthoregError, "failed"),
        (lambda t, v, u: u.price, OrthoregError, "failed"),
        (lambda t, v, u: (v - u @ t) * (v - v.mean()), OrthoregError, "other rows"),
        (lambda t, v, u: v * u[:, 0], IdentificationError, "does not identify"),
        (lambda t, v, u: (v - u @ t) ** 2 + 1, IdentificationError, "no solution"),
        (lambda t, v, u: np.where(v > 0, v - u @ t, np.nan), DataError, "not finite"),
    ],
)
def test_unusable_function_is_refused(shop, fit, function, error, message):
    with pytest.raises(error, match=message):
        fit(shop, function)


def test_too_few_equations_are_refused(shop, fit):
    with pytest.raises(IdentificationError, match="effects of d, d2"):
        fit(shop, lambda params, v, u: (v - u @ params) * u[:, 0], two=True)


def test_a_member_may_have_fewer_equations_than_treatments(shop, fit):
    def extra(params, v, u):
        return (v - u @ params) * (u[:, 0] ** 2 - 0.6)

    assert fit(shop, ["first", extra], two=True).jtest()[2] == 1
