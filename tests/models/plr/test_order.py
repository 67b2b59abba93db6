import numpy as np
import pytest
from scipy import stats

from orthoreg import OrthoregError
from orthoreg.models.plr.moments import MAX_POWER, MAX_STEIN_ORDER
from orthoreg.moments import Cumulant, Custom, Power, Stein, orthogonality_order

# The centred exponential has the moments 1, 2, 9 and 44 from the second on.
SKEWED = stats.expon()
DISCOUNT = stats.rv_discrete(values=([0, -0.5, -2, -4], [0.65, 0.2, 0.1, 0.05]))
CUMULANTS = [Cumulant(r) for r in range(2, MAX_POWER + 1)]
STEINS = [Stein(order) for order in range(2, MAX_STEIN_ORDER + 1)]


def label(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize(
    ("moment", "order"),
    [
        ("first", 1),
        ("skewness", 2),
        ("kurtosis", 3),  # its φ″ is the residual, whose mean is zero
        *[(Power(r), 2) for r in range(4, MAX_POWER + 1)],
        (Power(2, {2: 1}), 2),
        (Power(3, {2: 1, 3: 2}), 3),
        (Power(3, {2: 1}), 3),
        (Power(4, {3: 2, 4: 9}), 2),
        (Power(4, {4: 9}), 2),
        (Power(5, {4: 9, 5: 44}), 2),
        *[(moment, moment.r) for moment in CUMULANTS],
        *[(moment, moment.order) for moment in STEINS],
    ],
    ids=label,
)
def test_built_in_moment_has_its_order_and_finds_the_effect(moment, order):
    found = orthogonality_order(moment, SKEWED, effect=-3.0)
    assert found.identified
    assert found.order == order
    assert found.estimate == pytest.approx(-3.0, abs=1e-8)


@pytest.mark.parametrize("noise", [DISCOUNT, stats.poisson(2), stats.gamma(5, scale=9)])
@pytest.mark.parametrize(("moment", "order"), [("skewness", 2), (Cumulant(5), 5)])
def test_order_holds_under_other_laws(moment, order, noise):
    assert orthogonality_order(moment, noise).order == order


@pytest.mark.parametrize("noise", [stats.uniform(), stats.laplace(), stats.t(5)])
def test_symmetric_noise_defeats_skewness_and_gives_stein_an_order_more(noise):
    assert not orthogonality_order("skewness", noise).identified
    assert orthogonality_order("stein", noise).order == 3


@pytest.mark.parametrize(
    "moment",
    [
        *[Power(r) for r in range(2, MAX_POWER + 1)],
        Power(2, {2: 4}),
        Power(3, {2: 4, 3: 0}),
        *CUMULANTS,
        *STEINS,
        ["skewness", "kurtosis"],
        lambda params, v, u: (v - u @ params) * (u[:, 0] ** 2 - 4),
    ],
    ids=label,
)
def test_gaussian_noise_identifies_no_second_order_moment(moment):
    found = orthogonality_order(moment, stats.norm(5, 2))
    assert not found.identified
    assert found.order is None
    assert found.bias.empty


def test_gaussian_noise_identifies_first_order():
    assert orthogonality_order("first", stats.norm()).order == 1


def test_a_moment_of_infinite_variance_is_not_identified():
    assert not orthogonality_order("kurtosis", stats.t(5)).identified
    assert orthogonality_order("kurtosis", stats.t(9)).order == 3


def test_a_sample_identifies_a_moment_only_beyond_chance():
    rng = np.random.default_rng(0)
    assert orthogonality_order("stein", rng.exponential(size=800)).order == 2
    assert not orthogonality_order("stein", rng.normal(size=800)).identified


def test_a_fits_residual_frame_is_a_sample(shop, fit):
    res = fit(shop, "skewness")
    found = orthogonality_order("skewness", res.resid_treatment)
    assert found.order == 2
    measured = res.compare_moments().loc["skewness", "se_ratio"]
    assert found.se_ratio == pytest.approx(measured, rel=0.1)


def test_se_ratio_is_the_closed_form():
    # sd(η² − 1) / E η³, for a variance of one
    ratio = orthogonality_order("skewness", SKEWED).se_ratio
    assert ratio == pytest.approx(np.sqrt(9 - 1) / 2, rel=1e-10)


def test_first_order_bias_falls_fourfold_as_the_error_halves():
    bias = orthogonality_order("first", SKEWED).bias
    assert bias[1 / 64] / bias[1 / 128] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(("given", "order"), [({2: 1.1, 3: 2}, 1), ({2: 1, 3: 2.1}, 0)])
def test_wrong_known_moments_lower_the_order(given, order):
    assert orthogonality_order(Power(3, given), SKEWED).order == order


def test_a_combination_has_its_weakest_members_order():
    assert orthogonality_order(["skewness", "kurtosis"], SKEWED).order == 2
    assert orthogonality_order(["first", "stein"], SKEWED).order == 1


@pytest.mark.parametrize(
    ("phi", "order"),
    [
        (lambda u: u**3, 0),
        (lambda u: u**3 - 2, 1),
        (lambda u: u**2 - 1, 2),
        (lambda u: u**3 - 3 * u - 2, 3),
    ],
)
def test_plain_function_is_measured(phi, order):
    def moment(params, v, u):
        return (v - u @ params) * phi(u[:, 0])

    assert orthogonality_order(moment, SKEWED).order == order


def test_moment_nonlinear_in_its_parameter_is_measured():
    def logged(params, v, u):
        return (v - u @ np.exp(params)) * (u[:, 0] ** 2 - 1)

    found = orthogonality_order(Custom(logged, start=0), SKEWED, effect=3.0)
    assert found.order == 2
    assert found.estimate == pytest.approx(np.log(3.0))


def test_bounded_moment_is_orthogonal_only_for_a_symmetric_outcome():
    def bounded(params, v, u):
        return np.tanh(v - u @ params) * u[:, 0]

    assert orthogonality_order(bounded, DISCOUNT).order == 0
    assert orthogonality_order(bounded, DISCOUNT, outcome_noise=stats.norm()).order == 1


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_order_does_not_depend_on_units(scale):
    noise = stats.expon(scale=scale)
    assert orthogonality_order("stein", noise, effect=1 / scale).order == 2


def test_bias_that_follows_no_whole_power_is_refused():
    def cusp(params, v, u):
        return (v - u @ params) * u[:, 0] + np.sqrt(np.abs(u[:, 0]))

    with pytest.raises(OrthoregError, match="no whole power"):
        orthogonality_order(cusp, stats.randint(-1, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"moment": "auto"}, "no order of its own"),
        ({"moment": "third"}, "is not known"),
        ({"moment": Stein(by="brand")}, "values per row"),
        ({"moment": Power(2, {2: "variance"})}, "values per row"),
        ({"noise": "exponential"}, "noise needs"),
        ({"noise": None}, "noise needs"),
        ({"noise": [1.0, 2.0]}, "noise needs"),
        ({"noise": np.ones(50)}, "noise needs"),
        ({"noise": np.r_[np.arange(50), np.nan]}, "noise needs"),
        ({"noise": np.arange(50).reshape(25, 2)}, "one column"),
        ({"noise": stats.cauchy()}, "finite variance"),
        ({"noise": stats.gamma}, "noise needs"),
        ({"outcome_noise": 1.0}, "outcome_noise needs"),
        ({"effect": np.nan}, "effect must"),
        ({"noise": np.arange(2000), "outcome_noise": np.arange(2000)}, "too many"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(OrthoregError, match=message):
        orthogonality_order(**{"moment": "first", "noise": SKEWED, **arguments})
