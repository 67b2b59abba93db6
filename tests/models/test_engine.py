"""What every model gets from the engine, shown on plr and on the manual's own model."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import orthoreg
from orthoreg import OrthoregError

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "first_differences.py"
PLAIN = "y ~ treat(d) + nuisance(x1, x2, x3)"


@pytest.mark.parametrize("backend", ["memory", "dask"])
def test_a_model_in_one_file_has_clusters_repeats_a_summary_and_saving(frame, backend):
    level = np.random.default_rng(1).normal(size=(2, 1000))
    wide = frame.assign(y0=level[0], d0=level[1], g=frame.index % 50)
    wide = wide.assign(y=wide.y + wide.y0, d=wide.d + wide.d0)
    data = wide
    if backend == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(wide, npartitions=3)
    build = runpy.run_path(str(EXAMPLE))["first_differences"]
    options = {"learner": "lasso", "n_rep": 3, "moment": "first"}
    found = build(PLAIN, data, ("y0", "d0"), cluster="g").fit(**options)
    found = pickle.loads(pickle.dumps(found))
    expected = orthoreg.plr(PLAIN, frame.assign(g=wide.g), cluster="g").fit(**options)
    pd.testing.assert_frame_equal(found.summary_frame(), expected.summary_frame())
    assert "change in treatment" in str(found.summary())


@pytest.mark.parametrize("clustered", [False, True])
def test_one_fold_of_ols_is_the_textbook_estimator(frame, clustered):
    data = frame.assign(g=frame.index % 50, copy=2 * frame.x1)
    model = orthoreg.plr(
        f"{PLAIN} + nuisance(copy)", data, cluster="g" if clustered else None
    )
    found = model.fit(learner="ols", folds=1)
    cov = ("cluster", {"groups": data.g}) if clustered else ("HC1", None)
    ols = smf.ols("y ~ d + x1 + x2 + x3", data).fit(cov_type=cov[0], cov_kwds=cov[1])
    assert found.params["d"] == pytest.approx(ols.params["d"], rel=1e-10)
    assert found.bse["d"] == pytest.approx(ols.bse["d"], rel=1e-10)
    assert found.df_resid == ols.df_resid


@pytest.mark.parametrize("learner", ["ols", Ridge()], ids=str)
def test_first_stage_models_give_the_residuals(frame, learner):
    res = orthoreg.plr(PLAIN, frame).fit(learner=learner)
    x = frame[res.control_names].to_numpy()
    for fold, model in enumerate(res.first_stage_models["d"]):
        held = res.folds == fold
        found = frame.d[held] - model.predict(x[held])
        np.testing.assert_allclose(found, res.resid_treatment.d[held])
        assert model.coef_ == pytest.approx([0.8, 0.5, 0], abs=0.1)


def test_linear_fold_models_are_of_the_targets_even_when_contrasts_were_learnt(frame):
    res = orthoreg.plr(
        "y ~ treat(d) * x3 + nuisance(x1, x2)", frame.assign(x3=frame.x3 + 50)
    )
    res = res.fit(learner="lasso")
    x, held = frame.assign(x3=frame.x3 + 50)[res.control_names], res.folds == 0
    predicted = res.first_stage_models["d:x3"][0].predict(x[held])
    found = (frame.d * x.x3)[held] - predicted
    np.testing.assert_allclose(found, res.resid_treatment["d:x3"][held], atol=1e-8)


def test_compare_learners_gives_each_learners_own_fit(frame):
    model = orthoreg.plr(PLAIN, frame)
    table = model.compare_learners(["lasso", Ridge(), Ridge(9)], folds=3, seed=2)
    assert list(table.index) == ["lasso", "Ridge (2)", "Ridge (3)"]
    alone = model.fit(learner=Ridge(9), folds=3, seed=2)
    expected = [*alone.params, *alone.bse, *alone.first_stage.rmse, 0]
    assert table.iloc[2].tolist() == pytest.approx(expected)
    assert list(table) == ["coef", "std_err", "rmse_y", "rmse_d", "warnings"]
    with pytest.raises(OrthoregError, match="Did you mean folds"):
        model.compare_learners(["lasso"], fold=3)
    with pytest.raises(OrthoregError, match="a list of learners"):
        model.compare_learners("lasso")


def test_compared_learners_share_the_folds_that_the_most_flexible_needs(frame):
    data = frame.assign(t=frame.index)
    model = orthoreg.plr(f"{PLAIN} + nuisance(t)", data)
    tree = DecisionTreeRegressor(min_samples_leaf=30)
    table = model.compare_learners({"a": "ols", "b": tree}, cov_type="HAC")
    folds = model.fit(learner="auto", cov_type="HAC").folds
    alone = model.fit(learner="ols", cov_type="HAC", folds=folds)
    assert table.loc["a", "rmse_y"] == pytest.approx(
        alone.first_stage.rmse["y"], rel=1e-3
    )
    contiguous = model.fit(learner="ols", cov_type="HAC")
    assert table.loc["a", "coef"] != pytest.approx(contiguous.params["d"])


@pytest.mark.slow
def test_the_default_is_steady_in_a_small_sample(frame):
    model = orthoreg.plr(PLAIN, frame[:64])
    default, single = (
        [model.fit(seed=seed, **options) for seed in range(6)]
        for options in ({}, {"learner": "lasso"})
    )
    spread = [np.std([fit.params["d"] for fit in fits]) for fits in (default, single)]
    assert spread[0] < spread[1] / 2
    assert "Correcting the first stage" in str(default[0].summary())


def test_warnings_are_the_notes_that_were_raised(frame):
    with pytest.warns(orthoreg.OrthoregWarning) as caught:
        res = orthoreg.plr(PLAIN, frame, cluster=frame.index % 6).fit(use_t=False)
    assert res.warnings == [str(w.message) for w in caught]
    assert set(res.warnings) < set(res.notes)


def test_a_family_on_counted_rows_is_the_fit_of_the_repeated_rows(frame):
    short = frame.assign(y=frame.y > 0, f=1 + frame.index % 4)[:300]
    found = orthoreg.plr(PLAIN, short, family="binomial", freq_weights="f").fit()
    long = orthoreg.plr(
        PLAIN, short.loc[short.index.repeat(short.f)], family="binomial"
    )
    pd.testing.assert_frame_equal(found.summary_frame(), long.fit().summary_frame())
    assert found.cov_type == "HC1"


def test_predicting_without_the_lagged_rows_warns(frame):
    data = frame.assign(unit=frame.index // 10, t=frame.index % 10)
    model = orthoreg.plr(
        "y ~ treat(d) + nuisance(x1, x2, lag(x1, 1))", data, panel=("unit", "t")
    )
    with pytest.warns(orthoreg.OrthoregWarning, match="earlier periods"):
        assert model.fit(learner="ols").predict(data[data.t == 9]).isna().all()


@pytest.mark.filterwarnings("ignore:The controls still predict")
@pytest.mark.parametrize("learner", ["lasso", "auto"])
def test_fold_models_pick_a_frames_columns_by_name(frame, learner):
    data = frame.assign(d=frame.d + np.sin(2 * frame.x3))
    res = orthoreg.plr(PLAIN, data).fit(learner=learner, moment="first")
    held = res.folds == 2
    predicted = res.first_stage_models["d"][2].predict(data[held].iloc[:, ::-1])
    np.testing.assert_allclose(data.d[held] - predicted, res.resid_treatment.d[held])
