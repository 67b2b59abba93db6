"""Clustered errors, and the warning of dependent rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import orthoreg
from orthoreg import DataError, OrthoregError, OrthoregWarning, OrthoSGD
from orthoreg.streaming import clusters, monitor

FORMULA = "y ~ treat(d) + nuisance(a)"


def panel(weeks=100, stores=80, shocks=("week",), counts=False):
    """Draw a row per store and week, in the weeks' order; the effect is 0.5."""
    rng = np.random.default_rng(0)
    week, store = np.divmod(np.arange(weeks * stores), stores)
    frame = pd.DataFrame({"week": week, "store": store})
    a, v, e, shock = *rng.normal(size=(3, len(frame))), 0.0
    for name in shocks:
        in_d, in_y = rng.normal(0, 0.5, (2, frame[name].max() + 1))[:, frame[name]]
        v, shock = v + in_d, shock + in_y
    index = 0.5 * (a + v) + a / 4 + shock
    y = rng.poisson(np.exp(1 + index / 2 + shock / 2)) if counts else index + e
    return frame.assign(y=y, d=a + v, a=a, d2=rng.normal(size=len(frame)) + v)


def numbers(results):
    return [*results.params, *results.bse, results.nobs]


@pytest.mark.parametrize("ways", [["week"], ["store"], ["store", "week"]], ids=str)
@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_errors_match_statsmodels(ways, loss):
    frame = panel(shocks=ways, counts=loss == "poisson")
    family = sm.families.Poisson() if loss == "poisson" else sm.families.Gaussian()
    options = {"groups": frame[ways].to_numpy().squeeze()}
    glm = smf.glm("y ~ d + d2 + a", frame, family=family)
    theirs = glm.fit(cov_type="cluster", cov_kwds=options)
    assert theirs.bse["d"] > 1.3 * glm.fit(cov_type="HC0").bse["d"]
    model = OrthoSGD("y ~ treat(d, d2) + nuisance(a)", loss=loss, cluster=ways)
    ours = model.fit([frame])
    np.testing.assert_allclose(ours.bse, theirs.bse[["d", "d2"]], rtol=0.1)
    df, most = ours.df["d"], frame[ways].nunique().min() - 1
    assert 0.5 * most < df <= most
    half = np.diff(ours.conf_int().loc["d"])[0] / 2
    assert half == pytest.approx(stats.t.ppf(0.975, df) * ours.bse["d"])
    assert ours.cov_type == "cluster"


def test_a_cluster_for_each_row_gives_the_robust_error():
    frame = panel(shocks=()).rename_axis("row").reset_index()
    plain, clustered = (
        OrthoSGD(FORMULA, cluster=c).fit([frame]) for c in (None, "row")
    )
    assert clustered.params["d"] == plain.params["d"]
    assert clustered.bse["d"] == pytest.approx(plain.bse["d"], rel=2e-3)


def test_orange_juice_weeks_give_the_batch_fits_error(real_data):
    case, frame = real_data("oj3")
    frame = frame.sort_values("week", kind="stable")
    model = orthoreg.plr(case["formula"], frame, cluster="week")
    batch = model.fit(learner="lasso", moment="first")
    stream = OrthoSGD(case["formula"], cluster="week").fit([frame])
    assert stream.bse.iloc[0] == pytest.approx(batch.bse.iloc[0], rel=0.25)


def test_shocks_that_the_basis_absorbs_are_restored():
    # With a dummy for each pair of stores, every store has a leverage of a half.
    frame, rng = panel(stores=30, shocks=()), np.random.default_rng(1)
    d, shock = rng.normal(size=(2, 30))[:, frame.store]
    dummies = pd.get_dummies(frame.store // 2).to_numpy(float)
    features = np.linalg.qr(np.column_stack([dummies, frame.a]))[0]
    keys = frame.store.to_numpy()
    df = clusters.between_df(features, keys)
    assert df == pytest.approx(15, abs=0.1)
    u, e = (
        x - dummies @ np.linalg.lstsq(dummies, x, rcond=None)[0] for x in (d, shock)
    )
    sums = clusters.ClusterSums.of(keys, u[:, None], np.ones(len(u)), e, np.zeros(1))
    hc2 = pd.Series(u * e).groupby(keys).sum() / np.sqrt(1 - 15 / 30)
    np.testing.assert_allclose(sums.scores(np.zeros(1), df)[:, 0], hc2, rtol=0.01)


@pytest.mark.parametrize(
    ("labels", "retyped"),
    [
        (lambda s: s, lambda s: s.astype(float)),
        (lambda s: s + 2**60, lambda s: s.astype("category")),
        (lambda s: s, lambda s: s.map("{:03}".format)),
        (lambda s: pd.to_datetime(s, unit="D"), lambda s: s.astype(str)),
    ],
    ids=["floats", "long", "text", "dates"],
)
def test_chunks_checkpoints_and_dtypes_change_nothing(labels, retyped):
    frame = panel(shocks=["store"]).drop(columns=["week", "d2"])
    frame["store"] = labels(frame.store)
    whole = OrthoSGD(FORMULA, cluster="store").fit([frame])
    model = OrthoSGD("y ~ treat(d) + nuisance(...)", cluster="store")
    late = frame[6200:].assign(store=retyped(frame.store))
    for chunk in frame[:7], frame[7:4500], frame[4500:6200], late:
        model = pickle.loads(pickle.dumps(model.partial_fit(chunk)))
    assert numbers(model.results()) == numbers(whole)
    assert model.results().df["d"] == whole.df["d"] < 79


def test_memory_follows_the_clusters_and_not_the_rows():
    frame = panel(weeks=512, shocks=["store"])
    model = OrthoSGD(FORMULA, cluster="store")
    sizes = [len(pickle.dumps(model.partial_fit(frame))) for _ in range(3)]
    assert max(sizes) < 1.1 * sizes[0]


def test_rows_without_a_cluster_are_dropped_and_counted():
    frame = panel(weeks=40)
    frame["week"] = frame.week.mask(frame.store == 0)
    results = OrthoSGD(FORMULA, cluster="week").fit(frame)
    assert "Dropped 40 rows with missing values in week (40)." in results.notes


def test_three_clusters_give_the_batch_fits_freedom_and_one_is_refused():
    frame = panel(weeks=3, stores=4200, shocks=())
    model = OrthoSGD(FORMULA, cluster="week").partial_fit(frame[:4200])
    with pytest.raises(DataError, match="week has 1 cluster"):
        model.results()
    results = model.partial_fit(frame[4200:]).results()
    batch = orthoreg.plr(FORMULA, frame, cluster="week").fit(learner="ols", folds=3)
    assert results.df["d"] == pytest.approx(batch.df["d"], abs=0.02)
    assert "clustered by week, with t on 1.7 degrees" in " ".join(results.notes)


@pytest.mark.parametrize("cov_type", ["cluster", "CR3"])
def test_uneven_clusters_get_the_batch_fits_errors_and_freedom(cov_type):
    frame, rng = panel(shocks=()), np.random.default_rng(1)
    frame["g"] = rng.geometric(0.3, len(frame)).clip(max=12)
    frame["y"] += frame.d2 * rng.normal(size=13)[frame.g] * 0.3
    formula = "y ~ treat(d, d2) + nuisance(a)"
    model = orthoreg.plr(formula, frame, cluster="g")
    batch = model.fit(learner="ols", cov_type=cov_type)
    stream = OrthoSGD(formula, cluster="g", cov_type=cov_type).fit(frame)
    np.testing.assert_allclose(stream.df, batch.df, rtol=0.05)
    assert stream.bse["d2"] == pytest.approx(batch.bse["d2"], rel=0.05)
    assert stream.cov_type == cov_type


def test_cr3_is_the_spread_of_the_fits_without_each_cluster():
    frame, rng = panel(shocks=()), np.random.default_rng(1)
    frame["g"] = rng.geometric(0.4, len(frame)).clip(max=6)
    frame["y"] += (frame.d - frame.a) * rng.normal(size=7)[frame.g]
    fits = [smf.ols("y ~ d + a", frame[frame.g != g]).fit() for g in range(7)]
    whole, *without = (fit.params["d"] for fit in fits)  # no row has g = 0
    expected = np.sqrt(6 / 5 * ((np.array(without) - whole) ** 2).sum())
    results = OrthoSGD(FORMULA, cluster="g", cov_type="CR3").fit(frame)
    assert results.bse["d"] == pytest.approx(expected, rel=0.03)


def test_an_effect_that_one_cluster_decides_has_no_error():
    frame = panel(weeks=40, shocks=())
    frame["d"] *= frame.store == 0
    with pytest.warns(OrthoregWarning, match="rests on a single cluster"):
        results = OrthoSGD(FORMULA, cluster="store").fit(frame)
    assert np.isnan(results.bse["d"])


def test_few_rows_that_decide_get_t_as_in_the_batch_fit():
    frame = panel(weeks=40, shocks=())
    frame["d"] = 1.0 * (frame.index % 400 == 0)
    batch = orthoreg.plr(FORMULA, frame).fit(learner="ols")
    stream = OrthoSGD(FORMULA).fit(frame)
    assert stream.use_t
    assert stream.df["d"] == pytest.approx(batch.df["d"], rel=0.1)


@pytest.mark.parametrize("cluster", [np.arange(9), [], ["a", "a"], list("abc"), True])
def test_a_cluster_must_be_one_or_two_names(cluster):
    with pytest.raises(OrthoregError, match="name of a column"):
        OrthoSGD(FORMULA, cluster=cluster)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("cluster", "remedy"), [(None, 'cluster="week"'), ("store", "or two ways")]
)
def test_dependent_neighbours_warn(shuffled, cluster, remedy):
    frame, model = panel(), OrthoSGD(FORMULA, cluster=cluster)
    with pytest.warns(OrthoregWarning) as caught:
        results = model.fit(frame if shuffled else [frame])
    (text,) = (str(w.message) for w in caught if "Neighbouring" in str(w.message))
    assert remedy in text
    right = OrthoSGD(FORMULA, cluster="week").fit(frame).bse["d"] / results.bse["d"]
    assert float(text.split("about ")[1].split()[0]) == pytest.approx(right, rel=0.3)


def test_independent_scores_with_long_tails_seldom_look_dependent():
    rng = np.random.default_rng(0)
    scores = rng.standard_t(3, (2048, 500)) * rng.lognormal(size=(2048, 500))
    assert not monitor.missed_variance(monitor.neighbour_sums(scores, ())).any()


@pytest.mark.parametrize("by", ["y", "d", "a", ["store", "y"]], ids=str)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_sorted_frame_of_independent_rows_does_not_warn(draw, new_model, loss, by):
    results = new_model(loss=loss).fit(draw(3000, loss).sort_values(by))
    assert not any("Neighbouring" in note for note in results.notes)
