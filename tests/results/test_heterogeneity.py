"""Learnt effects and rules, against effects that are known."""

import lzma
import pickle
import re
from itertools import product
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special

import orthoreg
from orthoreg import DataError, OrthoregError
from orthoreg.results.targeting import tree

FORMULA = "y ~ treat(d) + nuisance(np.log(income), x, z, region)"


def draw(n=2000, seed=0, effect=None):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 2)), columns=["x", "z"])
    frame["income"] = rng.lognormal(3.5, 0.5, n)
    frame["region"] = rng.choice(["east", "north", "south", "a<b>c"], n)
    segment = (frame.income > 30) & frame.region.isin(["east", "a<b>c"])
    frame["effect"] = 3.0 * segment if effect is None else effect(frame)
    frame["d"] = 1 * (rng.random(n) < special.expit(frame.x / 2))
    frame["y"] = frame.d * frame.effect + frame.x + rng.normal(size=n)
    return frame.assign(fee=rng.choice([0.5, 4.0], n)).set_axis(np.arange(n)[::-1] * 3)


def rmse(table, truth):
    return np.sqrt(np.mean((table["effect"] - truth) ** 2))


@pytest.fixture(scope="module")
def frame():
    return draw()


@pytest.fixture(scope="module")
def fit(frame):
    return orthoreg.irm(FORMULA, frame).fit()


@pytest.fixture(scope="module")
def effects(fit):
    return fit.heterogeneity()


@pytest.fixture(scope="module")
def new():
    return draw(4000, seed=1).drop(columns=["y", "d"])


def test_effects_are_found_and_covered(effects, frame, new):
    for table, rows in (effects.effect(), frame), (effects.effect(new), new):
        assert table.index.equals(rows.index)
        assert rmse(table, rows.effect) < 0.4
        assert rows.effect.between(table.ci_lower, table.ci_upper).mean() > 0.9
        assert table.std_err.median() < 0.5
    assert effects.test().pvalue < 1e-6
    assert effects.importance.sum() == pytest.approx(1)
    assert effects.importance[["income", "region"]].sum() > 0.95


def test_groups_rise_from_no_effect_to_the_segments(effects, fit):
    groups = effects.groups(4)
    assert groups.nobs == 1200 and groups.params.index[0] == "group 1"
    assert (abs(groups.params.iloc[[0, 1, 3]] - [0, 0, 3]) < 3 * groups.bse.max()).all()
    assert groups.params.mean() == pytest.approx(fit.params.d, abs=2 * fit.bse.d)
    np.testing.assert_allclose(groups.bse.iloc[:2], 2 / np.sqrt(300), rtol=0.3)


@pytest.mark.parametrize("model", [orthoreg.irm, orthoreg.plr])
def test_a_constant_effect_is_given_as_one(model):
    fit = model(FORMULA, draw(800, effect=lambda f: 1.0)).fit()
    effects = fit.heterogeneity()
    np.testing.assert_allclose(effects.effect()["effect"], fit.params.d)
    assert not effects.importance.any() and effects.test()["pvalue"] > 0.05
    assert "not found to vary" in " ".join(str(effects.summary()).split())
    rows = draw(800, effect=lambda f: 1.0)
    assert effects.policy(0.2, budget=0.3).predict(rows).mean() == pytest.approx(0.3)
    assert not effects.policy(5).value.loc["rule"].any()


def test_held_out_rows_are_unseen_even_by_the_choice_of_terms(frame, effects):
    stages = effects.rows.holdout.stages
    changed = frame.copy()
    changed.iloc[stages[1].judging, frame.columns.get_loc("y")] += (
        5
        * np.sin(frame.z.iloc[stages[1].judging] * 3)
        * (2 * frame.d.iloc[stages[1].judging] - 1)
    )
    other = orthoreg.irm(FORMULA, changed).fit().heterogeneity()
    assert other.importance["z"] > 0.05
    for old, now in zip(stages, other.rows.holdout.stages, strict=True):
        assert not set(now.learnt) & set(now.judging)
        assert np.std(now.pattern - old.pattern) < 0.25


def test_an_amount_with_fixed_effects_clusters_and_dropped_rows():
    frame = draw(1500, effect=lambda f: 1 + f.z).assign(g=np.arange(1500) // 15)
    frame["d"] = frame.x + np.random.default_rng(1).normal(size=1500)
    frame["y"] = frame.d * frame.effect + frame.g % 7 + frame.x.to_numpy()[::-1]
    frame.iloc[3, 0], frame.iloc[9, -1] = np.nan, -1  # a gap, and a singleton
    fit = orthoreg.plr(FORMULA + " + absorb(g)", frame, cluster="g").fit()
    effects = fit.heterogeneity()
    table = effects.effect()
    assert table.index.equals(fit.resid.index)
    assert rmse(table, frame.effect[table.index]) < 0.2
    first = effects.rows.holdout.stages[0]
    groups = frame.g[table.index].to_numpy()
    assert not set(groups[first.learnt]) & set(groups[first.judging])
    with pytest.raises(OrthoregError, match="is an amount"):
        effects.policy()


def test_over_averages_over_the_other_controls():
    frame = draw(4000, effect=lambda f: f.z + 2 * (f.x > 1))
    frame["d"] = 1 * (np.random.default_rng(2).random(4000) < 0.5 - 0.4 * (frame.x > 1))
    frame["y"] = frame.d * frame.effect + np.random.default_rng(3).normal(size=4000) / 3
    effects = orthoreg.irm(FORMULA, frame).fit().heterogeneity("z")
    rows = pd.DataFrame({"z": [-1.0, 0.0, 1.0]})
    assert rmse(effects.effect(rows), rows.z + 2 * special.ndtr(-1)) < 0.07
    assert list(effects.importance.index) == ["z"]


def test_weights_choose_the_population(frame):
    rows = frame.assign(w=np.where(frame.effect > 0, 4.0, 1.0))
    effects = orthoreg.irm(FORMULA, rows, weights="w").fit().heterogeneity()
    value = effects.policy(1).value
    truth = np.average([(rows.effect - 1).clip(0), rows.effect - 1], 1, rows.w)
    assert (abs(value.gain - truth) < 3 * value.std_err).all()
    arms = effects.policy(1, budget=0.3).predict(rows)
    assert 0.29 < np.average(arms, weights=rows.w) <= 0.3


def test_several_arms_get_their_own_effects_and_labels():
    frame, rng = draw(2400), np.random.default_rng(5)
    frame["d"] = rng.choice(["a: none", "call", "mail"], 2400)
    gains = {"a: none": 0 * frame.z, "call": 2 * frame.z, "mail": 0 * frame.z + 1}
    frame["y"] = sum((frame.d == k) * x for k, x in gains.items()) + rng.normal(
        size=2400
    )
    effects = orthoreg.irm(FORMULA, frame).fit().heterogeneity()
    table = effects.effect(frame)["effect"]
    assert np.abs(table["d = call"] - gains["call"]).mean() < 0.15
    assert table["d = mail"].nunique() == 1 and len(effects.groups(2).params) == 4
    for depth in (None, 1):
        arms = effects.policy(depth=depth).predict(frame)
        assert (arms == np.where(frame.z > 0.5, "call", "mail")).mean() > 0.93
    assert len(effects.plot().axes) >= 3


@pytest.mark.parametrize(("depth", "cost"), list(product([None, 2], [1, "fee"])))
def test_a_rule_nears_the_best_gain_and_its_interval_covers(effects, new, depth, cost):
    rule = effects.policy(cost, depth=depth and depth + (cost == "fee"))
    net = new.effect - (new.fee if cost == "fee" else cost)
    gain, value = (rule.predict(new) * net).mean(), rule.value
    assert gain > 0.93 * net.clip(0).mean()
    assert (abs(value.gain - [gain, net.mean()]) < 3 * value.std_err).all()
    assert list(value) == ["gain", "std_err", "ci_lower", "ci_upper"]


def test_a_tree_is_what_it_prints(effects, new):
    rule = effects.policy(1, depth=2)
    (words,) = rule.parts.query("arm == 1")["rows"]
    assert "region in (a<b>c, east)" in words and words in str(rule)
    cut = float(words.split("income > ")[1].split()[0])
    chosen = (new.income > cut) & new.region.isin(["east", "a<b>c"])
    assert rule.predict(new[["income", "region"]]).equals(1 * chosen.rename("arm"))
    assert "a<b>c" not in rule.summary().as_html()
    assert len(rule.plot().axes) == 2


@pytest.mark.parametrize("depth", [None, 2])
def test_a_budget_is_kept_and_used(effects, frame, depth):
    arms = effects.policy(1, budget=0.15, depth=depth).predict(frame)
    assert 0.12 < arms.mean() <= 0.15 and frame.effect[arms > 0].mean() > 2.8
    assert not effects.policy(budget=0, depth=depth).predict(frame).any()


def test_the_tree_of_depth_two_is_the_best_of_all():
    rng = np.random.default_rng(0)
    values, gains = rng.integers(4, size=(3, 60)) * 1.0, rng.normal(size=(60, 3))
    splits = [values[j] <= cut for j, cut in product(range(3), range(4))]

    def best(rows, depth):
        if not depth:
            return gains[rows].sum(axis=0).max()
        return max(
            best(rows & x, depth - 1) + best(rows & ~x, depth - 1) for x in splits
        )

    found = tree.Search.of(values, ["number"] * 3, gains[:, 0]).best(gains, 2)
    gain = gains[np.arange(60), tree.arms_of(found, values)].sum()
    assert gain == pytest.approx(best(np.ones(60, bool), 2))


def test_plr_gives_rules_in_the_treatments_own_values(frame, new):
    rule = (
        orthoreg.plr(FORMULA, frame.assign(d=5 + 2 * frame.d))
        .fit()
        .heterogeneity()
        .policy(1)
    )
    arms, value = rule.predict(new), rule.value
    assert set(arms) == {5, 7}
    truth = np.mean([(arms == 7) * (new.effect - 1), new.effect - 1], axis=1)
    assert truth[0] > 0.5 and (abs(value.gain - truth) < 3 * value.std_err).all()


def test_saved_effects_and_rules_score_any_frame(effects, frame, new, tmp_path):
    rows = new.head(200).reset_index(drop=True)
    polars = pytest.importorskip("polars").DataFrame(rows.to_dict("list"))
    for one, name in (
        (effects, "effect"),
        (effects.policy("fee", 0.2), "predict"),
        (effects.policy(1, depth=2), "predict"),
    ):
        one.save(tmp_path / "file")
        content, loaded = (tmp_path / "file").read_bytes(), sm.load(tmp_path / "file")
        assert sum(x.tobytes() in content for x in frame.y.to_numpy()[:100]) == 0
        assert str(loaded.summary()) == str(one.summary()) and loaded.plot()
        expected, score = getattr(one, name)(rows), getattr(loaded, name)
        for found in (
            score(rows),
            score(polars),
            score(dd.from_pandas(rows, 3)).compute(),
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_new_rows_with_gaps_and_faults(effects, new):
    rows = new.head(3).assign(income=[np.nan, 40, 50])
    assert effects.effect(rows)["effect"].isna().tolist() == [True, False, False]
    for score in effects.effect, effects.policy(1, depth=2).predict:
        assert len(score(new[:0])) == 0
        with pytest.raises(DataError, match="mars"):
            score(new.assign(region="mars"))
        with pytest.raises(OrthoregError, match="income"):
            score(new.drop(columns="income"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -0.1}, "from 0 to 1"),
        ({"budget": 500}, "from 0 to 1"),
        ({"depth": 0}, "from 1 to 4"),
        ({"cost": "price"}, "price"),
        ({"cost": "region"}, "numbers"),
        ({"cost": np.nan}, "a number or a column"),
        ({"cost": [1, 2]}, "a number or a column"),
    ],
)
def test_bad_options_of_a_rule(effects, options, message):
    with pytest.raises(OrthoregError, match=message):
        effects.policy(**options)


def test_fits_that_cannot_tell_are_refused(frame, fit, effects):
    small = frame.head(300).assign(g=np.arange(300) % 10, z2=lambda f: f.d + f.z)
    for formula, options, message in [
        ("y ~ treat(d) * x", {}, "finds the modifiers"),
        ("y ~ treat(d, z) + nuisance(x)", {}, "one effect"),
        ("y ~ treat(d) + instrument(z2) + nuisance(x, z)", {}, "instrument"),
        ("y ~ treat(d) + nuisance(x)", {"cluster": "g"}, "20 clusters"),
        ("y ~ treat(d) + absorb(g)", {}, "no control"),
    ]:
        with pytest.raises(OrthoregError, match=message):
            orthoreg.plr(formula, small, **options).fit(learner="ols").heterogeneity()
    with pytest.raises(OrthoregError, match="Add fee there"):
        fit.heterogeneity(["x", "fee"])
    with pytest.raises(OrthoregError, match="save what heterogeneity"):
        pickle.loads(pickle.dumps(fit)).heterogeneity()
    with pytest.raises(OrthoregError, match="before saving"):
        pickle.loads(pickle.dumps(effects)).policy()
    treated = orthoreg.irm(FORMULA, small, estimand="att").fit().heterogeneity()
    with pytest.raises(OrthoregError, match='estimand="ate"'):
        treated.policy()


def test_heavy_noise_in_a_few_rows_does_not_hide_the_pattern():
    frame = draw(3000, effect=lambda f: 1 + f.z / 3)
    noise = np.random.default_rng(7).normal(size=3000) * np.exp(1.2 * frame.x).clip(0.3)
    frame["y"] = frame.d * frame.effect + noise
    effects = orthoreg.irm(FORMULA, frame).fit().heterogeneity()
    assert effects.test().pvalue < 1e-3 and effects.importance["z"] > 0.9


@pytest.mark.parametrize(
    ("term", "column", "words"),
    [
        ("v", lambda f: (1.0 * (f.x > 0)).where(f.z < 0), r"v is missing"),
        ("I(v / income)", lambda f: f.z * f.income, r"I\(v / income\) > -?0(\.0\d*)?"),
        (
            "v",
            lambda f: pd.Timestamp("2024-03-01", tz="Asia/Tokyo") + days(f),
            "v > 2024-03-01",
        ),
        ("v", lambda f: days(f), "v > 0 days"),
    ],
)
def test_a_tree_asks_about_gaps_ratios_and_dates(term, column, words):
    frame = draw(800, effect=lambda f: 4.0 * (f.z > 0))
    frame["v"] = column(frame)
    model = orthoreg.irm(
        f"y ~ treat(d) + nuisance(x, {term})", frame, missing="indicate"
    )
    rule = model.fit().heterogeneity().policy(2, depth=1)
    assert re.fullmatch(words, rule.parts.query("arm == 1")["rows"].item())
    assert (rule.predict(frame) == (frame.z > 0)).mean() > 0.97


def days(frame):
    return pd.to_timedelta(np.ceil(2 * frame.z), "D")


@pytest.mark.slow
def test_rules_that_could_mislead_warn_or_are_refused(frame, effects):
    rows = frame.head(600).assign(g=np.arange(600) // 10)
    labels = rows.assign(d=np.where(rows.d, "coupon", "none"))
    with pytest.warns(orthoreg.OrthoregWarning, match="reference is 'coupon'"):
        orthoreg.irm(FORMULA, labels).fit().heterogeneity().policy(1)
    by_region = orthoreg.irm(FORMULA, rows).fit().heterogeneity("region")
    with pytest.warns(orthoreg.OrthoregWarning, match="though the budget allows 15%"):
        by_region.policy(budget=0.15)
    with pytest.raises(OrthoregError, match="Fit irm"):
        orthoreg.plr(FORMULA + " + absorb(g)", rows).fit().heterogeneity().policy()
    with pytest.raises(OrthoregError, match="no trim="):
        orthoreg.irm(FORMULA, rows, trim=0.35).fit().heterogeneity().policy()
    late = frame.fee.rename("late")
    assert effects.policy(late).value.equals(effects.policy("fee").value)


def test_effects_and_a_rule_of_format_3_open():
    """The file holds those three, then rows and what they gave. Never replace it."""
    content = (
        Path(__file__).parents[1] / "saved" / "targeting-3.pickle.xz"
    ).read_bytes()
    effects, free, small, rows, table, arms = pickle.loads(lzma.decompress(content))
    rows = pd.DataFrame(rows)
    np.testing.assert_allclose(effects.effect(rows), table, rtol=1e-8)
    assert [rule.predict(rows).tolist() for rule in (free, small)] == arms
    assert "income" in str(small) and "group 5" in str(effects)


def test_blocks_that_confound_give_no_false_pattern():
    frame, rng = draw(2400, effect=lambda f: 1 + f.z), np.random.default_rng(4)
    block = np.arange(2400) // 20
    level = rng.normal(size=120)[block]
    frame["d"] = 1 * (rng.random(2400) < special.expit(level / 2))
    frame["y"] = frame.d * frame.effect + 3 * level + rng.normal(size=2400)
    model = orthoreg.irm("y ~ treat(d) + nuisance(x, z, C(b))", frame.assign(b=block))
    effects = model.fit().heterogeneity()
    assert rmse(effects.effect(), frame.effect) < 0.2
    assert "C(b) has too many levels" in effects.notes[0]


def test_a_function_that_holds_rows_is_saved_with_neither_effects_nor_rules():
    frame = draw(300)

    def relative(values):
        return values / frame.income.mean()

    fit = orthoreg.irm("y ~ treat(d) + nuisance(relative(income), x)", frame).fit()
    effects = fit.heterogeneity()
    for one in effects, effects.policy(1):
        with pytest.warns(orthoreg.OrthoregWarning, match="may hold rows"):
            content = pickle.dumps(one)
        assert frame.y.to_numpy()[0].tobytes() not in content
