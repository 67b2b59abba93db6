import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from first_stage import cross_fit
from scipy import sparse

from orthoreg import DataError, IdentificationError, plr
from orthoreg.blocks import InMemory
from orthoreg.crossfit import absorb, engine
from orthoreg.crossfit.dataset import Dataset


def panel(units=40, periods=8):
    rng = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(units * periods), periods)
    effect = rng.normal(size=units)[unit] + 0.3 * rng.normal(size=periods)[period]
    x = rng.normal(size=(len(unit), 2)) + effect[:, None] / 2
    d = x[:, 0] + effect + rng.normal(size=len(unit))
    y = -d + x[:, 1] + 3 * effect + rng.normal(size=len(unit)) / 2
    return y, d, x, unit, period


def demeaned_outcome(design):
    absorber = absorb.Absorber.of(Dataset.of(design), np.arange(0))
    return absorber.demean(InMemory(design.targets)).rows[:, 0]


def warnings_of(stage):
    return " ".join(note.text for note in stage.notes if note.warning)


@pytest.mark.parametrize("ways", [1, 2, 3])
def test_demeaning_is_weighted_regression_on_dummies(build, ways):
    y, d, x, _, _ = panel()
    rng = np.random.default_rng(1)
    groups = {f"g{i}": rng.integers(5 + 9 * i, size=len(y)) for i in range(ways)}
    w = rng.lognormal(size=len(y))
    dummies = np.hstack([pd.get_dummies(g).to_numpy(float) for g in groups.values()])
    coef = np.linalg.lstsq(dummies * np.sqrt(w)[:, None], y * np.sqrt(w), rcond=None)[0]
    design = build(y, d, x, weights=w, absorb=groups)
    expected = y - dummies @ coef
    np.testing.assert_allclose(demeaned_outcome(design), expected, atol=1e-9)
    assert cross_fit(design).variance[0] == pytest.approx(
        np.average(expected**2, weights=w)
    )


def test_a_long_chain_of_levels_converges_or_is_an_error(build, monkeypatch):
    y, d, x, _, _ = panel(100, 8)
    rows = np.arange(800)
    design = build(y, d, x, absorb={"a": rows // 4, "b": (rows + 2) // 4})
    demeaned = demeaned_outcome(design)
    assert np.abs(np.bincount(rows // 2, demeaned)).max() < 1e-7
    monkeypatch.setattr(absorb, "_MAX_ITERATIONS", 20)
    with pytest.raises(DataError, match="a, b did not converge"):
        cross_fit(design)


def test_slopes_in_a_control_that_hardly_moves_converge_soon(monkeypatch):
    y, d, x, unit, period = panel(100, 8)
    size = np.exp(2 * np.random.default_rng(1).normal(size=100)[unit] + x[:, 0] / 30)
    frame = pd.DataFrame({"y": y, "d": d, "unit": unit, "t": period, "size": size})
    monkeypatch.setattr(absorb, "_MAX_ITERATIONS", 100)
    model = plr("y ~ treat(d) + absorb(unit, t, unit[size])", frame)
    frame = frame.assign(size=size / frame.groupby("unit")["size"].transform("mean"))
    expected = smf.ols("y ~ d + C(t) + C(unit) * size", frame).fit().params["d"]
    assert model.fit(learner="ols", folds=1).params["d"] == pytest.approx(expected)


def test_singletons_are_dropped_until_none_is_left(build):
    y, d, x, unit, period = panel()
    # Dropping row 0 leaves row 1 alone in its unit.
    unit[:2], period[0] = 99, 99
    design = build(y, d, x, absorb={"unit": unit, "t": period}, clusters={"unit": unit})
    stage = cross_fit(design)
    assert stage.design.positions.tolist() == list(range(2, 320))
    assert len(stage.design.clusters[0].levels) == 40
    assert (stage.absorbed_df(False), stage.absorbed_df(True)) == (47, 8)
    assert "2 singleton rows" in stage.notes[0].text
    with pytest.raises(DataError, match=r"unit with no fitted effect \(99\)"):
        stage.repeats[0].predictor.predict(design)


def test_predictions_include_the_effects(build):
    y, d, x, unit, period = panel()
    design = build(y, d, x + 50, absorb={"unit": unit, "t": period})
    predicted = cross_fit(design, learner="ols").repeats[0].predictor.predict(design)
    full = np.hstack([x, *(pd.get_dummies(g).to_numpy(float) for g in (unit, period))])
    expected = full @ np.linalg.lstsq(full, design.targets, rcond=None)[0]
    np.testing.assert_allclose(predicted, expected, atol=0.01)


def test_controls_that_the_effects_explain_are_dropped(build):
    y, d, x, unit, period = panel()
    groups = {"unit": unit, "t": period}
    more = np.column_stack([np.sqrt(unit) + np.sin(period) + 1e9, x, 0.1 * unit])
    stage = cross_fit(build(y, d, more, absorb=groups), learner="ols")
    expected = cross_fit(build(y, d, x, absorb=groups), learner="ols").repeats[0]
    np.testing.assert_allclose(
        stage.repeats[0].residuals, expected.residuals, atol=1e-9
    )
    assert sorted(stage.strongest) == [1, 2]


def test_a_treatment_that_the_effects_determine_is_refused(build):
    y, _, x, unit, period = panel()
    design = build(y, np.sqrt(unit) + period, x, absorb={"unit": unit, "t": period})
    with pytest.raises(
        IdentificationError, match="d0 has no variation left once unit, t"
    ):
        cross_fit(design, learner="forest")


def test_sparse_controls_are_demeaned_or_refused(build, monkeypatch):
    y, d, x, unit, _ = panel()
    design = build(y, d, x[:, :0], sparse=sparse.csr_array(x), absorb={"unit": unit})
    expected = cross_fit(build(y, d, x, absorb={"unit": unit})).repeats[0].residuals
    np.testing.assert_allclose(cross_fit(design).repeats[0].residuals, expected)
    monkeypatch.setattr(engine, "_DENSE_BYTES", 100)
    with pytest.raises(DataError, match="2 sparse controls"):
        cross_fit(design)


@pytest.mark.slow
def test_a_nonlinear_learner_finds_curvature_under_effects(build, slope):
    y, d, x, unit, _ = panel(150, 4)
    bend = np.sin(2 * x[:, 0]) + x[:, 1] ** 2 / 2
    design = build(y + bend, d + bend, x, absorb={"unit": unit})
    assert slope(cross_fit(design)) > -0.5
    stage = cross_fit(design, learner="stack", folds=3)
    assert slope(stage) == pytest.approx(-1, abs=0.12)
    fit = stage.repeats[0]
    assert np.abs(np.bincount(unit, fit.residuals[:, 0])).max() < 1e-9
    in_sample = design.targets - fit.predictor.predict(design)
    assert np.corrcoef(in_sample[:, 0], fit.residuals[:, 0])[0, 1] > 0.9


@pytest.mark.parametrize("kind", ["cluster", "two-way", "given", "blocked"])
def test_a_control_nested_in_the_folds_is_absorbed(build, kind):
    y, d, x, unit, period = panel()
    clusters = {"cluster": {"u": unit}, "two-way": {"t": period, "u": unit}}.get(kind)
    options = {"given": {"folds": unit % 4}, "blocked": {"blocked": True}}.get(kind, {})
    design = build(y, d, x, cats={"C(u)": unit}, clusters=clusters)
    stage = cross_fit(design, learner="ols", **options)
    explicit = build(y, d, x, absorb={"u": unit}, clusters=clusters)
    expected = cross_fit(explicit, learner="ols", **options).repeats[0]
    np.testing.assert_allclose(stage.repeats[0].residuals, expected.residuals)
    np.testing.assert_allclose(
        stage.repeats[0].predictor.predict(design), expected.predictor.predict(explicit)
    )
    assert stage.design.names.absorbed == ("C(u)",)
    assert "40 of the 40 levels" in stage.notes[0].text and not warnings_of(stage)


@pytest.mark.parametrize("held", [10, 35])
def test_a_control_with_many_levels_held_out_is_absorbed(build, slope, held):
    y, d, x, unit, period = panel()
    folds = np.where(unit < held, unit, period) % 4
    stage = cross_fit(build(y, d, x, cats={"C(u)": unit}), learner="ols", folds=folds)
    assert f"{held} of the 40 levels of C(u)" in stage.notes[0].text
    assert stage.design.names.absorbed == ("C(u)",) and not warnings_of(stage)


def test_one_rare_level_is_no_cause_for_a_warning(build, data):
    stage = cross_fit(build(*data, cats={"C(g)": np.r_[9, np.arange(299) % 3]}))
    assert not stage.notes


@pytest.mark.parametrize("absorbs", [False, True])
def test_hand_made_dummies_nested_in_the_folds_are_fitted_on_all_rows(
    build, slope, absorbs
):
    y, d, x, unit, _ = panel()
    dummies = np.hstack([x, pd.get_dummies(unit).to_numpy(float)])
    other = {"t": np.random.default_rng(1).integers(6, size=len(y))} if absorbs else {}
    stage = cross_fit(build(y, d, dummies, clusters={"u": unit}, absorb=other))
    explicit = cross_fit(
        build(y, d, x, clusters={"u": unit}, absorb={"u": unit} | other)
    )
    assert slope(stage) == pytest.approx(slope(explicit), rel=1e-6)
    assert not warnings_of(stage)


def test_hand_made_dummies_are_absorbed_rather_than_shrunk(build, slope):
    y, d, x, unit, _ = panel()
    expected = slope(cross_fit(build(y, d, x, absorb={"u": unit})))
    dummies = pd.get_dummies(unit).to_numpy(float)
    for design in (
        build(y, d, np.hstack([x, dummies])),
        build(y, d, x, sparse=sparse.csr_array(dummies)),
    ):
        assert slope(cross_fit(design)) == pytest.approx(expected, abs=0.01)
        assert not cross_fit(design, learner="ols").notes
    unrelated = np.random.default_rng(1).random(dummies.shape) < 0.05
    assert not cross_fit(build(y, d, np.hstack([x, unrelated]))).notes


def test_many_thin_levels_are_absorbed_rather_than_shrunk(build, slope):
    y, d, x, unit, period = panel(100, 6)
    stage = cross_fit(build(y, d, x, cats={"C(u)": unit, "C(t)": period}))
    assert stage.design.names.absorbed == ("C(u)",) and not warnings_of(stage)
    assert slope(stage) == pytest.approx(-1, abs=0.06)
