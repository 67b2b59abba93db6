"""The default's correction: what it removes, what it widens, and how steady it is."""

import pickle
import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, special
from scipy.spatial import distance

import orthoreg
from orthoreg.learners import adaptive
from orthoreg.learners.base import Block
from orthoreg.learners.edges import best_grid
from orthoreg.learners.neighbours import Neighbours
from orthoreg.learners.search_rows import SortedFeature
from orthoreg.learners.surface_evidence import SurfaceEvidence
from orthoreg.simulation import grid_data
from orthoreg.simulation.shapes import DESIGNS

FORMULA = "y ~ treat(d) + nuisance(x0, x1, x2, x3)"
SHAPES = {
    "waves": lambda x: 1.5 * np.sin(9 * np.hypot(x[0] - 0.4, x[1] - 0.6) + 4 * x[2]),
    "board": lambda x: np.sign(np.sin(4 * np.pi * x[0]) * np.sin(3 * np.pi * x[1])),
    "stairs": lambda x: np.floor(5 * x[0]) - 2,
    "ellipse": lambda x: 2.0 * (np.hypot(x[0] - x[1], 2 * x[1] - 0.9) < 0.45),
    "signs": lambda x: np.sign(x[1:] - 0.5).prod(axis=0),
    "growing waves": lambda x: 2 * np.sin(7 * np.pi * x[0]) * (0.3 + x[1]),
    "score card": lambda x: 2.0 * ((x > [[0.3], [0.5], [0.6], [0.5]]).sum(axis=0) > 1),
    "islands": lambda x: 2.0 * (np.sin(19 * x[0]) + np.sin(15 * x[1] + 5 * x[0]) > 0.5),
}


def draw(shape="waves", n=600, seed=0, arms=False):
    """Give a frame whose effect is 1. It also has the confounding and both noises."""
    rng = np.random.default_rng(seed)
    x, (u, e) = rng.random((4, n)), rng.normal(size=(2, n))
    h = SHAPES[shape](x)
    d = 1.0 * (rng.random(n) < special.expit(h)) if arms else h + u
    frame = pd.DataFrame(x.T).add_prefix("x").assign(y=d + 2 * h + e, d=d)
    return frame.assign(h=h, u=u, e=e, g=np.arange(n) // 6, w=rng.uniform(1, 3, n))


def note(results):
    text = " ".join(str(results.summary()).split())
    found = re.search(r"Correcting .* moved .* by (\S+); (\d+)% of its interval", text)
    return found and (float(found[1]), int(found[2]) / 100)


def errors(results, effect=1.0):
    return float((results.params.iloc[0] - effect) / results.bse.iloc[0])


@pytest.fixture(scope="module")
def waves():
    return (frame := draw()), orthoreg.plr(FORMULA, frame).fit()


@pytest.mark.slow
def test_it_removes_the_bias_of_the_cross_fitted_estimate(monkeypatch):
    monkeypatch.setattr(
        adaptive, "find_network", lambda *_: None
    )  # it leaves too little
    gaps = []
    for seed in range(8):
        frame = draw(seed=seed)
        fit = orthoreg.plr(FORMULA, frame).fit()
        u, oracle = fit.resid_treatment.d, 1 + frame.u @ frame.e / (frame.u @ frame.u)
        plain = u @ fit.resid_outcome / (u @ u)
        assert note(fit)[0] == pytest.approx(fit.params.d - plain, rel=0.06)
        gaps.append((np.array([plain, fit.params.d]) - oracle) * np.sqrt(len(u)))
    plain, corrected = np.mean(gaps, axis=0)
    assert plain > 1.5 and abs(corrected) < plain / 2


def test_the_note_gives_the_share_of_the_interval_that_is_for_bias(waves):
    fit = waves[1]
    rows = fit.model.momcond(fit.params)[:, 0]
    slope = np.mean(rows - fit.model.momcond(fit.params + 1)[:, 0])
    sandwich = np.linalg.norm(rows) / len(rows) / slope
    assert rows.mean() == pytest.approx(0, abs=1e-10)
    assert note(fit)[1] == pytest.approx(1 - sandwich / fit.bse.d, abs=0.01)
    assert note(fit)[1] > 0.1 and "finer detail" in str(fit.summary())
    assert fit.compare_moments().loc["first", "std_err"] == pytest.approx(fit.bse.d)


@pytest.mark.parametrize("shape", ["board", "stairs"])
@pytest.mark.slow
def test_sharp_edges_are_fitted_better_than_by_boosting(shape):
    frame = draw(shape, 1000)
    model = orthoreg.plr(FORMULA, frame)
    ours, trees = (
        np.mean((model.fit(learner=x).resid_treatment.d - frame.u) ** 2)
        for x in ("auto", "boosting")
    )
    assert ours < trees


@pytest.mark.parametrize("model", [orthoreg.plr, orthoreg.irm])
@pytest.mark.slow
def test_seeds_row_orders_and_cluster_codes_hardly_move_it(model):
    frame = draw(arms=model is orthoreg.irm)
    others = frame.sample(frac=1, random_state=0), frame.assign(g=frame.g * 37 % 100)
    fits = [model(FORMULA, frame, cluster="g").fit(seed=seed) for seed in (0, 1)]
    fits += [model(FORMULA, rows, cluster="g").fit() for rows in others]
    assert np.std([fit.params.d for fit in fits], ddof=1) < 0.15 * fits[0].bse.d


def test_linear_data_get_least_squares_and_no_allowance():
    frame = grid_data("linear", n=500)
    fit = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit()
    ols = smf.ols("y ~ " + "+".join(frame.columns[1:]), frame).fit(cov_type="HC3")
    assert fit.params.d == pytest.approx(ols.params.d, rel=1e-9)
    assert fit.bse.d == pytest.approx(ols.bse.d, rel=0.03)
    assert "nothing but lines" in " ".join(str(fit.summary()).split())


def test_skewed_noise_is_not_taken_for_steps():
    frames = (grid_data("linear", "discount", n=500, seed=i) for i in range(12))
    fits = (orthoreg.plr("y ~ treat(d) + nuisance(...)", x).fit() for x in frames)
    assert sum(note(fit) is not None for fit in fits) <= 2


def test_with_fixed_effects_weights_and_an_instrument():
    frame = draw(n=900)
    level, taste = np.random.default_rng(1).normal(size=(2, 900))
    level = level[frame.g]
    frame = frame.assign(z=frame.d + level, d=frame.d + taste + level)
    frame["y"] += 2 * taste + 3 * level
    formula = FORMULA + " + instrument(z) + absorb(g)"
    model = orthoreg.plr(formula, frame, weights="w", cluster="g")
    assert abs(errors(model.fit())) < 2 < 4 < errors(model.fit(learner="lasso"))


def varying(seed, n, slope):
    """Fit a mean slope of 1. Give its bias and its error, in the oracle's errors."""
    rng = np.random.default_rng(seed)
    x, (u, e) = rng.normal(size=(4, n)), rng.normal(size=(2, n))
    h = np.sin(1.5 * x[0]) + (x[1] ** 2 - 1) / 2
    d, noise = h + u, e + slope(x, h) * u
    frame = pd.DataFrame(x.T).add_prefix("x")
    frame = frame.assign(d=d, y=(1 + slope(x, h)) * d + h + e)
    fit, unit = orthoreg.plr(FORMULA, frame).fit(), np.std(u * noise) / n**0.5
    return (fit.params.d - 1 - u @ noise / (u @ u)) / unit, fit.bse.d / unit


def test_a_close_fit_keeps_the_weight_of_sparse_rows_whose_slope_differs():
    biases = [varying(seed, 800, lambda x, h: -h)[0] for seed in range(4)]
    assert abs(np.mean(biases)) < 0.7


@pytest.mark.parametrize(
    "slope", [lambda x, h: h / 2, lambda x, h: (x[3] > 1) - 0.16], ids=["h", "segment"]
)
def test_a_slope_that_varies_is_not_taken_for_a_bias(slope):
    assert varying(0, 4000, slope)[1] < 2


def test_a_close_fit_does_not_pull_an_instruments_estimate_towards_least_squares():
    biases = []
    for seed in range(3):
        frame, z = draw(n=800, seed=seed), np.random.default_rng(9).normal(size=800)
        noise = 3 * frame.u + frame.e / 2
        frame = frame.assign(z=z, d=2 * frame.h + z + frame.u)
        frame["y"] = frame.d + noise
        fit = orthoreg.plr(FORMULA + " + instrument(z)", frame).fit()
        oracle = 1 + z @ noise / (z @ (z + frame.u))
        biases.append((fit.params.d - oracle) / (noise.std() / 800**0.5))
    assert abs(np.mean(biases)) < 0.3


@pytest.mark.slow
def test_a_few_large_groups_of_a_measurement_are_learnt_and_not_held_out():
    rng = np.random.default_rng(0)
    x, h = DESIGNS["health"](rng, 20_000)
    u, e = rng.normal(size=(2, 20_000))
    frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, y=3 * h + u + e)
    fit = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit()
    assert fit.params.d == pytest.approx(1 + u @ e / (u @ u), abs=0.4 / 20_000**0.5)


@pytest.mark.slow
def test_each_arm_is_balanced_to_the_estimands_own_population():
    frame = draw(n=1500, arms=True)
    frame["y"] += 2 * frame.d * frame.h
    for estimand, rows in (("ate", frame), ("att", frame[frame.d == 1])):
        fit = orthoreg.irm(FORMULA, frame, estimand=estimand).fit()
        assert abs(errors(fit, 1 + 2 * rows.h.mean())) < 2
        assert fit.bse.d < 0.22 and "balancing" in str(fit.summary())


@pytest.mark.parametrize("terms", ["treat(d)", "treat(d):C(x3 > 0.5)"])
def test_a_scenario_agrees_with_the_corrected_effects(terms):
    frame = draw(arms=True)
    fit = orthoreg.irm(FORMULA.replace("treat(d)", terms), frame).fit()
    total = fit.scenario(frame.assign(d=0.0), frame.assign(d=1.0), levels=False).iloc[0]
    mean = fit.effect(frame.assign(d=0.0), frame.assign(d=1.0))["effect"].mean()
    gap = (total["after"] - total["before"]) / len(frame) - mean
    assert abs(gap) < 0.75 * fit.bse.min() and note(fit)


@pytest.mark.parametrize("kind", ["rounded", "counted", "set by group"])
def test_ordinary_files_are_corrected_too(kind):
    frame, options = draw(n=400), {}
    if kind == "rounded":
        frame = frame.assign(x3=frame.y.std() * frame.u[::-1].to_numpy()).round(2)
    elif kind == "counted":
        frame, options = frame.assign(f=frame.w.round()), {"freq_weights": "f"}
    else:
        frame = frame.loc[frame.index.repeat(3)].reset_index(drop=True)
        frame["y"] += np.random.default_rng(1).normal(size=len(frame))
    assert note(orthoreg.plr(FORMULA, frame, **options).fit())


def test_an_uncorrected_default_says_so(waves):
    fit = waves[1].model.fit(learner={"outcome": "auto", "treatment": "ridge"}, n_rep=1)
    assert "is not corrected" in " ".join(str(fit.summary()).split())


def test_the_centres_of_a_surface_are_no_rows(monkeypatch):
    monkeypatch.setattr(adaptive, "find_network", lambda *_: None)
    fit = orthoreg.plr(FORMULA, frame := draw()).fit()
    blend = fit._results._fit.predictors["variables"].parts[0].models.members[0]
    basis = blend.members[1].basis
    z = basis.read(Block.of(frame[["x0", "x1", "x2", "x3"]].to_numpy()))
    points = basis.surface.scales @ basis.coordinates(basis.surface.features, z)
    gaps = distance.cdist(basis.surface.centres.T, points.T).min(axis=1)
    spacing = np.sort(distance.cdist(points.T, points.T))[:, 1]
    assert np.median(gaps) > np.median(spacing) / 3


def test_a_family_is_corrected_and_its_margins_follow():
    frame = draw(n=800)
    frame["y"] = np.random.default_rng(1).poisson(np.exp(1 + frame.d / 5 + frame.h / 2))
    fit = orthoreg.plr(FORMULA, frame, family="poisson").fit()
    assert abs(errors(fit, 0.2)) < 2 and note(fit)[0] != 0
    margins = fit.get_margeff()
    assert margins.margeff[0] == pytest.approx(fit.params.d * frame.y.mean(), rel=1e-6)


def test_did_is_corrected():
    units = draw(n=800, arms=True)
    frame = units.loc[units.index.repeat(3)].rename_axis("unit").reset_index()
    frame["t"] = np.tile(range(3), len(units))
    frame["d"] *= frame.t == 2
    noise = np.random.default_rng(1).normal(size=len(frame))
    frame["y"] = frame.d + 2 * frame.h * frame.t + noise
    fit = orthoreg.did(FORMULA, frame, panel=("unit", "t")).fit()
    assert abs(errors(fit)) < 2 and note(fit)[0] < 0 < note(fit)[1]


def test_a_lagged_outcome_is_not_overfitted_in_time():
    rng, t, y = np.random.default_rng(0), np.arange(2000), np.zeros(2001)
    for i in t:
        y[i + 1] = 0.6 * y[i] + np.sin(i / 300) + rng.normal()
    frame = pd.DataFrame({"y": y[1:], "d": y[:-1], "t": t})
    fit = orthoreg.plr("y ~ treat(d) + nuisance(t)", frame).fit()
    assert fit.params.d == pytest.approx(0.6, abs=0.06) and not note(fit)
    assert "because d is an earlier outcome" in " ".join(str(fit.summary()).split())


@pytest.mark.parametrize("options", [{"learner": "ridge"}, {"moment": "skewness"}])
@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_other_learners_and_moments_are_left_as_they_are(options):
    frame = grid_data("wiggly", n=400)
    fit = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit(n_rep=1, **options)
    assert not note(fit)


@pytest.mark.parametrize("model", [orthoreg.plr, orthoreg.irm])
@pytest.mark.slow
def test_dask_gives_the_same_correction_from_a_subsample(model, monkeypatch):
    monkeypatch.setattr(adaptive, "_MOST", 600)
    frame = draw(n=800, arms=model is orthoreg.irm)
    memory, parts = (
        model(FORMULA, rows, weights="w").fit()
        for rows in (frame, dd.from_pandas(frame, npartitions=3))
    )
    assert re.search("surface|network", str(memory.summary()))
    np.testing.assert_allclose(parts.conf_int(), memory.conf_int(), rtol=1e-6)


def test_units_do_not_matter_and_a_saved_fit_is_whole(waves):
    frame, fit = waves
    other = frame.assign(x0=1e6 * frame.x0 + 3e7, y=1e3 * frame.y)
    ends = orthoreg.plr(FORMULA, other).fit().conf_int() / 1e3
    np.testing.assert_allclose(ends, fit.conf_int(), rtol=1e-6)
    loaded, new = pickle.loads(pickle.dumps(fit)), draw(seed=9).query("abs(d) < 3")
    np.testing.assert_array_equal(loaded.predict(new), fit.predict(new))
    np.testing.assert_array_equal(loaded.robust_conf_int(), fit.robust_conf_int())
    assert np.mean((new.y - loaded.predict(new)) ** 2) < 1.8


def test_the_gradient_of_the_evidence():
    rng = np.random.default_rng(0)
    x, terms, (y, root) = (
        rng.normal(size=(3, 80)),
        rng.normal(size=(4, 80)),
        rng.random((2, 80)),
    )
    evidence = SurfaceEvidence(x, root, y, terms, np.ones(4), np.arange(4) > 1, 20)
    at = rng.normal(size=8) / 3
    numeric = optimize.approx_fprime(at, lambda logs: evidence.loss(logs, 20)[0], 1e-6)
    np.testing.assert_allclose(evidence.loss(at, 20)[1], numeric, rtol=1e-3, atol=1e-3)


def test_a_grid_with_no_margins_is_found():
    x = np.random.default_rng(0).random((2, 2000))
    values = np.where((x[0] > 0.5) ^ (abs(x[1] - 0.5) < 0.25), 1.0, -1.0)
    cuts = best_grid(list(map(SortedFeature.of, x)), values, np.ones(2000)).cuts
    # An edge between two of the places that are tried may take both.
    assert [set(np.round(20 * each)) for each in cuts] == [{10}, {5, 15}]


def test_neighbours_leave_out_a_rows_own_point():
    points = np.repeat(np.arange(30.0), 2)[None]
    found = Neighbours.of(points).witnesses(
        np.eye(60)[:, 20:21], points[0], np.ones(60)
    )
    found = found[::2, 0, 0]
    np.testing.assert_allclose(found[5:16] * 8, [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0])


def gap_to_oracle(frame, fit):
    """Give the estimate less that of one who knows h, in the latter's errors."""
    oracle = 1 + frame.u @ frame.e / (frame.u @ frame.u)
    return (fit.params.d - oracle) * np.sqrt(len(frame))


@pytest.mark.parametrize("shape", ["ellipse", "signs", "growing waves", "score card"])
def test_shapes_that_no_one_term_shows_are_found(shape, tmp_path):
    frame = draw(shape, 2000)
    fit = orthoreg.plr(FORMULA, frame).fit()
    assert abs(gap_to_oracle(frame, fit)) < (1.5 if shape == "score card" else 1)
    assert fit.bse.d * np.sqrt(2000) < 1.5
    fit.save(tmp_path / "fit")
    again = type(fit).load(tmp_path / "fit").predict(frame.head(50))
    np.testing.assert_array_equal(again, fit.predict(frame.head(50)))


def test_edges_too_many_to_fit_widen_the_interval():
    frame = draw("islands", 2000)
    fit = orthoreg.plr(FORMULA, frame).fit()
    assert gap_to_oracle(frame, fit) > 1
    assert abs(errors(fit)) < 2 and note(fit)[1] > 0.3


def two_periods(units, effect="1"):
    frame = units.loc[units.index.repeat(2)].rename_axis("unit").reset_index()
    frame["t"] = np.tile(range(2), len(units))
    frame["d"] *= frame.t
    return frame.assign(y=frame.eval(f"({effect}) * d + t * (2 * h + e)"))


@pytest.mark.slow
def test_edges_widen_the_intervals_of_irm_and_did_too():
    frame = draw("islands", 4000, arms=True)
    did = orthoreg.did(FORMULA, two_periods(frame), panel=("unit", "t"))
    for fit in (orthoreg.irm(FORMULA, frame).fit(), did.fit()):
        assert abs(errors(fit)) < 2 and note(fit)[1] > 0.2


def test_did_takes_no_varying_effect_for_a_bias():
    units = draw("growing waves", 1500, arms=True)
    constant, varying = (
        orthoreg.did(FORMULA, two_periods(units, effect), panel=("unit", "t")).fit()
        for effect in ("1", "1 + 12 * x1")
    )
    assert note(varying)[1] <= note(constant)[1] + 0.05


@pytest.mark.parametrize("seed", [0, 5, 6])
def test_fine_steps_are_found_in_few_rows(seed):
    frame = draw("stairs", 400, seed)
    oracle = 1 + frame.u @ frame.e / (frame.u @ frame.u)
    assert abs(errors(orthoreg.plr(FORMULA, frame).fit(), oracle)) < 0.6


def test_fine_steps_are_found_beside_fixed_effects():
    for seed in range(3):
        frame = draw("stairs", 900, seed).eval("y = y + 3 * sin(g)")
        fit = orthoreg.plr(f"{FORMULA} + absorb(g)", frame).fit()
        noise = frame.e - frame.e.groupby(frame.g).transform("mean")
        left = fit.resid_outcome - fit.resid_treatment.d
        assert np.mean((left - noise) ** 2) < 0.06


def test_a_clusters_own_control_does_not_follow_its_shocks():
    rng, g = np.random.default_rng(0), np.arange(2000) // 10
    (x0, shock), (x1, u, e) = (
        rng.normal(size=(2, 200))[:, g],
        rng.normal(size=(3, 2000)),
    )
    frame = pd.DataFrame({"x0": x0, "x1": x1, "g": g, "d": x0 + u})
    frame["y"] = frame.d + x0 + np.sin(2 * x1) + shock + e
    fit = orthoreg.plr("y ~ treat(d) + nuisance(x0, x1)", frame, cluster="g").fit()
    line = pd.DataFrame({"x0": np.linspace(-1.5, 1.5, 400), "x1": 0.0, "d": 0.0})
    assert np.abs(np.diff(fit.predict(line))).max() < 0.2


def test_a_logit_survives_rows_far_out_in_a_control():
    rng = np.random.default_rng(0)
    x = np.round(rng.standard_t(2, (2, 4000)) * 3)
    chance = np.where((x[0] >= 0) & (x[1] >= 0), 0.13, 0.62)
    frame = pd.DataFrame({"x0": x[0], "x1": x[1], "y": rng.normal(size=4000)})
    frame["d"] = rng.random(4000) < chance
    fit = orthoreg.irm("y ~ treat(d) + nuisance(I(x0), I(x1))", frame).fit()
    assert np.abs(np.ravel(fit.propensity) - chance).mean() < 0.03


def test_a_curve_gets_more_knots_where_it_needs_them():
    x, u, e = np.random.default_rng(0).random((3, 3000))
    h = np.sin(45 * x**2)
    frame = pd.DataFrame({"x": x, "d": h + 3 * u, "y": 3 * (h + u + e)})
    fit = orthoreg.plr("y ~ treat(d) + nuisance(x)", frame).fit()
    assert np.var(fit.resid_treatment.d - 3 * u) < 0.035  # .053 with the usual knots


@pytest.mark.parametrize("model", [orthoreg.plr, orthoreg.irm])
def test_an_effect_that_dwarfs_the_noise_does_not_end_the_search(model):
    frame = draw("waves", 400, arms=model is orthoreg.irm)
    frames = frame, frame.eval("y = y + 10_000 * d")
    small, large = (model(FORMULA, x).fit() for x in frames)
    gap = large.params.iloc[0] - 10_000 - small.params.iloc[0]
    assert abs(gap) < 0.02 * small.bse.iloc[0]


@pytest.mark.slow
def test_strata_of_the_fit_remove_part_of_what_stairs_leave(monkeypatch):
    def bias():
        errors = []
        for seed in range(6):
            rng = np.random.default_rng(seed)
            x, (u, e) = rng.random((4, 500)), rng.normal(size=(2, 500))
            h = np.floor(4 * np.hypot(x[0], x[1]) + x[0] * x[2])
            frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, y=3 * h + u + e)
            errors.append(orthoreg.plr(FORMULA, frame).fit().params.d - 1 - u @ e / 500)
        return np.mean(errors)

    balanced = bias()
    monkeypatch.setattr("orthoreg.learners.refits.strata", lambda *_: None)
    assert abs(balanced) < 0.8 * bias()
