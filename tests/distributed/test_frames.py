"""Dask frames give the fit of the same rows in memory."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from layouts import careers
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import orthoreg
from orthoreg import DataError, IdentificationError, OrthoregError
from orthoreg.models.plr import model as plr
from orthoreg.moments import Cumulant, Power, Stein

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")

PLAIN = "y ~ treat(d) + nuisance(x1, x2, x3)"
TREE = DecisionTreeRegressor(min_samples_leaf=20)
CUTS = [0, 1, 1, 130, 700, 701, 1200]  # with an empty partition and one-row ones


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    x1, x2, x3, z1, z2, e = rng.normal(size=(6, 1200))
    d = x1 + z1 / 2 + z2 / 2 + 2 * rng.exponential(size=1200)
    frame = pd.DataFrame(
        {"d": d, "x1": x1, "x2": x2 + 1e9, "x3": x3, "z1": z1, "z2": z2}
    )
    frame["y"] = -d + x1 + x2 + e
    frame["kind"] = np.sort(rng.choice(list("abc"), 1200))[::-1]
    frame["arm"] = rng.choice(["none", "low", "high"], 1200)
    frame["store"] = "s" + pd.Series(rng.integers(40, size=1200)).astype(str)
    frame["w"] = rng.integers(0, 9, 1200)
    frame["m2"], frame["wild"] = 4.0, np.r_[z1[:-1], 9999]
    frame["pair"] = rng.integers(400, size=1200)  # some are singletons
    frame[["per_store", "size"]] = frame.groupby("store")[["z1", "z2"]].transform(
        "first"
    )
    frame.loc[[0, 5, 900], "x3"] = np.nan
    return frame


def partitioned(frame, cuts=CUTS):
    parts = [frame[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    return dd.from_map(lambda i: parts[i], range(len(parts)), meta=frame[:0])


def assert_same(ours, memory):
    np.testing.assert_allclose(ours.params, memory.params, rtol=1e-7)
    np.testing.assert_allclose(ours.bse, memory.bse, rtol=1e-7)
    pd.testing.assert_frame_equal(ours.compare_moments(), memory.compare_moments())
    assert str(ours.summary()) == str(memory.summary())


@pytest.mark.parametrize(
    ("formula", "model", "fit"),
    [
        (PLAIN, {}, {}),
        (PLAIN + " + absorb(store, kind, pair)", {"weights": "w"}, {}),
        (PLAIN + " + absorb(arm)", {"cluster": ["store", "pair"]}, {"folds": 3}),
        ("y ~ treat(d) + nuisance(x1, store)", {"cluster": "store"}, {}),
        ("y ~ treat(d) + nuisance(x1, wild)", {}, {"learner": "ols"}),
        ("y ~ treat(per_store) + nuisance(x1, size)", {}, {"learner": TREE}),
        (PLAIN + " + absorb(pair)", {}, {"learner": LinearRegression()}),
        (PLAIN, {"freq_weights": "w"}, {"learner": "ols", "folds": 1}),
        (PLAIN, {"cluster": "store", "weights": "w"}, {"n_rep": 2, "seed": 4}),
        (PLAIN, {}, {"learner": {"outcome": "ridge", "treatment": "ols"}, "folds": 2}),
        (PLAIN, {}, {"moment": Stein(by="kind")}),
        (PLAIN, {}, {"moment": Power(2, {2: "m2"}), "cov_type": "HC0"}),
        (PLAIN, {"weights": "w"}, {"moment": ["skewness", Cumulant(4)]}),
        (PLAIN + " + instrument(z1, z2)", {"cluster": "store"}, {}),
        ("y ~ treat(arm, d) + nuisance(kind * C(x1 > 0), x2)", {}, {}),
        (
            "y ~ treat(d):kind + nuisance(... - store - m2 - pair - wild - per_store - "
            "size)",
            {},
            {},
        ),
        (
            "y ~ treat(standardize(d)) + nuisance(bs(center(x1), df=6), bs(w, 5), x3)",
            {"weights": "w"},
            {},
        ),
    ],
)
def test_any_partitioning_gives_the_fit_in_memory(
    rows, formula, model, fit, monkeypatch
):
    monkeypatch.setattr(plr, "DIAGNOSTIC_ROWS", 800)
    ours, memory = (
        orthoreg.plr(formula, data, **model).fit(**fit)
        for data in (partitioned(rows), rows)
    )
    assert_same(ours, memory)
    loaded = pickle.loads(pickle.dumps(ours))
    np.testing.assert_allclose(
        loaded.predict(rows[6:9]), memory.predict(rows[6:9]), rtol=1e-6
    )


def test_bounds_and_robust_sets_run_on_the_partitions(rows):
    ours, memory = (
        orthoreg.plr(PLAIN, data).fit() for data in (partitioned(rows), rows)
    )
    pd.testing.assert_frame_equal(
        ours.sensitivity().bounds, memory.sensitivity().bounds
    )
    pd.testing.assert_frame_equal(ours.robust_conf_int(), memory.robust_conf_int())
    with pytest.raises(OrthoregError, match="not supported for Dask"):
        _ = ours.resid


def test_the_lasso_reads_a_large_frame_three_times(rows):
    reads = []

    def read(i):
        reads.append(i)
        values = np.random.default_rng(i).normal(size=(12_000, 3))
        return pd.concat([rows] * 10).assign(
            **dict(zip(["x1", "x2", "x3"], values.T, strict=True))
        )

    data = dd.from_map(read, range(4), meta=rows[:0])
    orthoreg.plr(PLAIN, data).fit(learner="lasso")
    assert reads.count(3) == 3


def test_hand_made_dummies_are_absorbed_as_in_memory(rows):
    data = rows[["y", "d"]].join(pd.get_dummies(rows.index % 59).add_prefix("g"))
    for frame in (data, partitioned(data)):
        res = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit(learner="lasso")
        assert any("has 59 levels" in text for text in res.notes)


def test_movers_are_found_though_their_rows_lie_in_different_partitions():
    data = careers(0.4, workers=300, firms=30).sample(
        frac=1, random_state=0, ignore_index=True
    )
    formula = "y ~ treat(d) + nuisance(x, firm) + absorb(worker)"
    ours, memory = (orthoreg.plr(formula, x).fit() for x in (partitioned(data), data))
    assert any("same firm" in text for text in ours.notes)
    assert_same(ours, memory)


@pytest.mark.parametrize(
    ("formula", "model", "fit", "name"),
    [
        (PLAIN, {"subset": [1, 2]}, {}, "subset"),
        (PLAIN, {}, {"folds": np.arange(1200) % 5}, "folds"),
        (PLAIN, {}, {"cov_type": "HAC"}, "HAC"),
        (PLAIN, {}, {"n_jobs": 2, "learner": "lasso"}, "n_jobs"),
        ("y ~ treat(d) + nuisance(I((x1 - x1.mean())**2))", {}, {}, "other rows"),
        ("y ~ treat(d) + nuisance(x1.shift())", {}, {}, "other rows"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(rows, formula, model, fit, name):
    with pytest.raises(OrthoregError, match=f"{name}.*not supported for Dask"):
        orthoreg.plr(formula, partitioned(rows), **model).fit(**fit)


def test_bad_data_get_the_errors_of_memory(rows):
    with pytest.raises(IdentificationError, match="function of the treatment"):
        orthoreg.plr(PLAIN, partitioned(rows.assign(x1=2 * rows["d"]))).fit()
    with pytest.raises(OrthoregError, match="Did you mean x1"):
        orthoreg.plr("y ~ treat(d) + nuisance(X1)", partitioned(rows))
    with pytest.raises(DataError, match="x1 is missing in all"):
        orthoreg.plr(PLAIN, partitioned(rows.assign(x1=np.nan)))


def test_rows_that_change_between_passes_are_an_error(rows):
    sizes = iter(range(1000, 0, -1))
    data = dd.from_map(lambda _: rows[: next(sizes)], [0], meta=rows[:0])
    with pytest.raises(DataError, match="persist"):
        orthoreg.plr(PLAIN, data).fit()


@pytest.mark.slow
def test_cluster_survives_a_restart_and_serves_joblib(rows):
    import joblib
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        ours = orthoreg.plr(PLAIN, partitioned(rows), cluster="store").fit()
        memory = orthoreg.plr(PLAIN, rows, cluster="store").fit()
        assert_same(ours, memory)
        holder = max(client.has_what().items(), key=lambda item: len(item[1]))
        assert holder[1]
        client.restart_workers([holder[0]])
        pd.testing.assert_frame_equal(ours.robust_conf_int(), memory.robust_conf_int())

        model = orthoreg.plr(PLAIN, rows)
        with joblib.parallel_config(backend="dask"):
            remote = model.fit(learner=LinearRegression(), n_jobs=2)
        np.testing.assert_allclose(
            remote.params, model.fit(learner="ols").params, rtol=1e-6
        )
    with pytest.raises(OrthoregError, match="cluster that has been closed"):
        ours.robust_conf_int()


def test_rows_that_change_order_between_passes_are_an_error(rows):
    seeds = iter(range(100))
    data = dd.from_map(
        lambda _: rows.sample(frac=1, random_state=next(seeds)), [0], meta=rows[:0]
    )
    with pytest.raises(DataError, match=r"changed order.*persist"):
        orthoreg.plr(PLAIN, data).fit()


@pytest.mark.parametrize("term", ["I(yr - yr.min())", "I(yr / np.nanmax(yr))"])
def test_a_pooled_term_is_refused_where_each_partition_has_one_value(rows, term):
    data = partitioned(rows.assign(yr=2019 + rows.index // 600), [0, 600, 1200])
    with pytest.raises(OrthoregError, match="other rows"):
        orthoreg.plr(f"y ~ treat(d) + nuisance({term})", data)


@pytest.mark.slow
def test_tiny_partitions_raise_no_alarm_of_leakage(rows):
    res = orthoreg.plr(PLAIN, partitioned(rows, list(range(0, 41, 2)))).fit(n_rep=1)
    assert not any("transformation" in note for note in res.notes)


def test_an_error_in_the_values_names_its_partition(rows):
    data = rows.assign(x1=rows.x1.mask(rows.index == 800, np.inf))
    with pytest.raises(DataError, match="In partition 5, x1 is infinite in 1 row"):
        orthoreg.plr(PLAIN, partitioned(data))
