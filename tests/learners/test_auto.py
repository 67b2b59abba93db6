import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from statsmodels.genmod.families import Binomial

import orthoreg
from orthoreg.blocks import InMemory
from orthoreg.learners import adaptive
from orthoreg.learners.auto import Auto
from orthoreg.learners.base import Block, Task
from orthoreg.learners.layout import Layout
from orthoreg.simulation import grid_data, shapes

pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
FORMULA = "y ~ treat(d) + nuisance(...)"
SHAPES = {
    "steps": lambda x: 1.5 * (x[0] > 0.3) + 2.0 * (x[1] > -0.5) * (x[2] < 0.7),
    "triple": lambda x: x[0] * x[1] * x[2],
    "index": lambda x: np.abs(x[:4].sum(axis=0)),
    "waves": lambda x: np.sin(2 * x[0]) + np.cos(3 * x[1]),
}


def fit(data, formula=FORMULA, **options):
    return orthoreg.plr(formula, data).fit(moment="first", n_rep=1, **options)


def draw(shape="waves", n=1500, p=5, seed=0):
    """Give data whose effect is 1, and whose noises have variance 1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(p, n))
    h = SHAPES[shape](x)
    d = h + rng.normal(size=n)
    columns = {f"x{j}": column for j, column in enumerate(x)}
    return pd.DataFrame({"y": d + 2 * h + rng.normal(size=n), "d": d, **columns})


def near(results, effect=1.0):
    return (np.abs(results.params - effect) < 3 * results.bse).all()


def learn(x, y, weights=None, arms=None, **options):
    ranks = np.arange(len(x))
    block = Block(x, None, y[:, None], weights, ranks % 5, ranks, arms=arms)
    names = tuple(map(str, range(x.shape[1])))
    task = Task(InMemory(block), Layout(5), len(x), ("y",), names, **options)
    return Auto().fit(task, [0])


@pytest.fixture(scope="module")
def waves():
    data = draw()
    return data, fit(data)


def test_clear_lines_in_few_rows_get_the_estimate_of_least_squares():
    data = grid_data("linear", n=64)
    default, exact = fit(data), fit(data, learner="ols", folds=1)
    assert abs(default.params - exact.params).item() < 0.05 * default.bse.item()


@pytest.mark.parametrize("shape", SHAPES)
def test_finds_the_effect_where_the_lasso_does_not(shape):
    data = draw(shape)
    results = fit(data)
    assert near(results)
    assert results.resid_treatment.d.var() < 1.15
    assert not near(fit(data, learner="lasso"))


def test_the_summary_says_what_was_chosen_and_gained(waves):
    text = " ".join(str(waves[1].summary()).split())
    assert "splines" in text
    assert "out-of-fold squared error fell by" in text


@pytest.mark.slow
def test_choosing_terms_on_all_folds_fits_next_to_no_noise():
    ratios = []
    for seed in range(30):
        x = np.random.default_rng(seed).normal(size=(600, 13))
        y = x[:, 0] ** 2 + x[:, -1]
        error = y - learn(x[:, :-1], y).predictions.rows[:, 0]
        ratios.append(error.var() / x[:, -1].var())
    assert 0.99 < np.mean(ratios) < 1.06


def test_units_do_not_matter(waves):
    data, results = waves
    other = fit(data.assign(x0=1e6 * data.x0 + 3e7, x1=data.x1 / 1e9, y=1e3 * data.y))
    assert other.params.d / 1e3 == pytest.approx(results.params.d, rel=1e-6)


def test_a_wild_value_gives_no_wild_prediction(waves):
    data = waves[0].copy()
    data.loc[7, "x0"], data.loc[8, "x1"] = 999999, -1e4
    results = fit(data)
    assert near(results)
    assert results.resid_treatment.d.abs().max() < 6


def test_a_saved_fit_predicts_new_rows(waves):
    new = draw(seed=1)
    predicted = pickle.loads(pickle.dumps(waves[1])).predict(new)
    np.testing.assert_array_equal(predicted, waves[1].predict(new))
    assert np.mean((new.y - predicted) ** 2) < 1.15


def test_rows_of_weight_zero_are_predicted_but_not_trained_on():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(1500, 3)), rng.integers(3, size=1500).astype(float)
    y = np.sin(2 * x[:, 0]) + rng.normal(size=1500) / 2
    spoilt = learn(x, np.where(weights > 0, y, 50.0), weights).predictions.rows
    np.testing.assert_allclose(spoilt, learn(x, y, weights).predictions.rows, atol=1e-8)
    assert np.mean((spoilt[:, 0] - np.sin(2 * x[:, 0])) ** 2) < 0.02


@pytest.mark.parametrize(("family", "p"), [(None, 4), (Binomial(), 4), (None, 200)])
def test_a_yes_or_no_target_gets_probabilities(family, p):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, p))
    chance = special.expit(2 * x[:, 0] + x[:, 1] ** 2 - 1)
    learned = learn(x, 1.0 * (rng.random(2000) < chance), family=family)
    predicted = learned.predictions.rows[:, 0]
    assert predicted.min() >= 0 and predicted.max() <= 1
    assert np.mean((predicted - chance) ** 2) < 0.008


def test_one_model_predicts_under_every_arm():
    rng = np.random.default_rng(0)
    x, arms = rng.normal(size=(2000, 4)), rng.integers(3, size=2000)
    means = np.sin(2 * x[:, :1]) + np.outer(1 + x[:, 1] ** 2, [0, 1, -1])
    y = means[np.arange(2000), arms] + rng.normal(size=2000) / 2
    predicted = learn(x, y, arms=arms, n_arms=3).predictions.rows
    assert np.mean((predicted - means) ** 2) < 0.03


def test_trees_take_what_the_basis_leaves(monkeypatch):
    monkeypatch.setattr(adaptive, "find_network", lambda *_: None)
    monkeypatch.setattr(adaptive, "find_surface", lambda *_: (None, False))
    rng = np.random.default_rng(0)
    x = rng.integers(12, size=(3000, 2))
    means = rng.normal(size=(12, 12))[x[:, 0], x[:, 1]]
    learned = learn(x.astype(float), means + rng.normal(size=3000))
    assert "trees" in learned.labels[0]
    assert np.mean((learned.predictions.rows[:, 0] - means) ** 2) < 0.12


def test_fixed_effects_with_few_rows_each():
    rng = np.random.default_rng(0)
    unit = np.arange(2400) // 3
    level = rng.normal(size=800)[unit]
    x = level + rng.normal(size=2400)
    h = np.sin(2 * x) + x**2 / 2
    d = h + level + rng.normal(size=2400)
    y = d + 2 * h - 3 * level + rng.normal(size=2400)
    data = pd.DataFrame({"y": y, "d": d, "x": x, "unit": unit})
    results = fit(data, "y ~ treat(d) + nuisance(x) + absorb(unit)")
    assert near(results)
    assert np.mean((y - results.predict(data)) ** 2) < 0.75  # 2/3 is left of the noise


def test_noise_shared_within_clusters_is_not_taken_for_a_shape():
    gains = []
    for seed in range(4):
        data = grid_data("linear", "gaussian", clusters=50, seed=seed)
        model = orthoreg.plr(FORMULA, data, cluster="cluster")
        default, lasso = (
            model.fit(learner=x).resid_treatment.d for x in ("auto", "lasso")
        )
        gains.append(1 - default.var() / lasso.var())
    assert np.mean(gains) < 0.03


def test_more_controls_than_rows():
    assert near(fit(draw(n=400, p=600)))


def test_many_sparse_controls():
    data, rng = draw(n=3000), np.random.default_rng(1)
    group = rng.integers(300, size=3000)
    shift = rng.normal(size=300)[group] / 3
    data = data.assign(g=group, d=data.d + shift, y=data.y + shift)
    assert near(fit(data, "y ~ treat(d) + nuisance(x0, x1, x2, C(g))"))


def test_an_instrument_and_two_treatments():
    data, rng = draw(), np.random.default_rng(1)
    z, shock = data.x0**2 + rng.normal(size=1500), rng.normal(size=1500)
    data = data.assign(z=z, e=z + shock, y=data.y + z + 2 * shock)
    controls = "nuisance(x0, x1, x2)"
    other = data.assign(y=data.y - data.d)
    assert near(fit(other, f"y ~ treat(e) + instrument(z) + {controls}"))
    assert near(fit(data.assign(y=data.y - shock), f"y ~ treat(d, e) + {controls}"))


@pytest.fixture
def states():
    rng = np.random.default_rng(0)
    state, year = rng.integers(30, size=2000), rng.integers(8, size=2000)
    data = pd.DataFrame({"state": state, "year": year, "x": rng.normal(size=2000)})
    data = data.assign(group=state % 2, post=1 * (year > 3), above=1 * (data.x > 0.2))
    data = data.assign(both=data.group * data.post, late=data.x * data.post)
    data["law"] = 1 * ((state < 15) & (year > 3))
    return data.assign(age=rng.normal(size=2000), y=rng.normal(size=2000))


@pytest.mark.parametrize(
    ("d", "controls"),
    [
        ("both", "group, post"),
        ("law", "C(state), year"),
        ("law", "state, year"),
        ("late", "x, post"),
    ],
)
def test_only_the_products_that_reproduce_a_treatment_stay_out(states, d, controls):
    age = states.age * (1 + 0.5 * (states[d] > 0))
    level = (
        states.group + states.post + (states.state % 3 if "state" in controls else 0)
    )
    data = states.assign(
        age=age, y=states.y + states[d] + age**2 + level * (d != "late")
    )
    formula = f"y ~ treat({d}) + nuisance({controls}, age)"
    results = fit(data, formula)
    assert results.params[d] == pytest.approx(1, abs=0.25)
    assert "irm" not in " ".join(results.notes)
    assert fit(data, formula, learner="lasso").params[d] > 1.25


def shelf(n_brands, n=1500):
    """Give rows by product that hold every product's price, as scanner files do."""
    rng = np.random.default_rng(0)
    x, brand = rng.normal(size=n), rng.integers(n_brands, size=n)
    prices = np.exp(rng.normal(size=(n, n_brands)) / 2 + x[:, None] ** 2 / 5).round(2)
    data = (
        pd.DataFrame(prices).add_prefix("p").assign(x=x, price=prices[range(n), brand])
    )
    data["y"] = x**2 - 2 * np.log(data.price) + brand % 2 + rng.normal(size=n)
    return data.assign(brand=brand)


@pytest.mark.parametrize("n_brands", [3, 8])
@pytest.mark.parametrize("stored", ["text", "number", "dummies"])
def test_a_price_among_all_prices_gives_one_answer_in_any_order(n_brands, stored):
    data = shelf(n_brands)
    formula = "y ~ treat(np.log(price)) + nuisance(...)"
    right = fit(data, formula[:-4] + "I(x**2), C(brand))", learner="ols", folds=1)
    if stored != "number":
        data["brand"] = "b" + data.brand.astype(str)
    if stored == "dummies":
        data = pd.get_dummies(data, drop_first=True)
    for rows in (data, data.sort_values("price")):
        results = fit(rows, formula)
        assert results.params.item() == pytest.approx(-2, abs=3 * right.bse.item())
        assert results.bse.item() < 1.6 * right.bse.item()
        assert "np.log(price) follows one of p0, p1" in " ".join(results.notes)


def test_the_prices_keep_their_products_with_each_other():
    data, rng = shelf(3), np.random.default_rng(1)
    both = 3 * np.log(data.p0) * np.log(data.p1)
    data["ad"] = both + rng.normal(size=len(data))
    data = data.assign(y=data.y + data.ad + both, size=data.brand**2 + 0.5)
    results = fit(data, "y ~ treat(np.log(price), ad) + nuisance(...)")
    assert results.params.tolist() == pytest.approx([-2, 1], abs=0.15)


@pytest.mark.parametrize("kind", ["two waves", "one dose", "rising"])
def test_a_treatment_in_order_within_groups_is_not_taken_for_a_control(kind):
    rng, (g, t) = np.random.default_rng(0), np.divmod(np.arange(480), 12)
    x, noise = rng.normal(size=(40, 480)), rng.normal(size=480)
    if kind == "two waves":
        x, noise = x[:, 12 * g + t // 6], noise[12 * g + t // 6]
    x += (kind == "rising") * 9 * t
    d = {"two waves": noise, "one dose": noise * (t == 0), "rising": 9 * t + noise}[
        kind
    ]
    data = pd.DataFrame(x.T).add_prefix("x").assign(area=rng.random(40)[g], d=d, g=g)
    data["y"] = d + np.sin(2 * x[0]) + rng.normal(size=480)
    results = orthoreg.plr("y ~ treat(d) + nuisance(...)", data, cluster="g").fit()
    assert "would reproduce" not in " ".join(results.notes)


def test_a_code_with_rare_values_is_one_in_any_order():
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, 201) ** 1.3
    code = rng.permutation(200)[rng.choice(200, 3000, p=chances / chances.sum())]
    level, (u, e) = rng.normal(size=200)[code], rng.normal(size=(2, 3000))
    data = pd.DataFrame({"code": code / 100, "d": level + u, "y": 3 * level + u + e})
    for seed in range(3):
        rows = data.sample(frac=1, random_state=seed)
        results = fit(rows, "y ~ treat(d) + nuisance(code)")
        assert near(results) and "groups were absorbed" in " ".join(results.notes)


def test_a_price_that_only_follows_a_list_price_keeps_its_products():
    data = shelf(3)
    noise = np.random.default_rng(1).normal(size=len(data)) / 10
    # The list price confounds, so an estimate without its product would be near 0.
    data = data.assign(price=data.price * np.exp(noise))
    data["y"] += 2 * np.log(data.price) - 4 * noise
    results = fit(data, "y ~ treat(np.log(price)) + nuisance(...)")
    assert results.params.item() == pytest.approx(-2, abs=0.8)
    assert "would reproduce" not in " ".join(results.notes)


@pytest.mark.parametrize("trend", [0, 1])
def test_a_proxy_of_the_group_costs_precision_only_if_trends_depend_on_it(
    states, trend
):
    age = states.age / 2 + 2 * states.group
    data = states.assign(age=age, y=states.y + states.both + trend * age * states.post)
    formula = "y ~ treat(both) + nuisance(group, post, age)"
    right = fit(data, formula[:-1] + ", age:post" * trend + ")", learner="ols", folds=1)
    results = fit(data, formula)
    assert results.params.both == pytest.approx(right.params.both, abs=right.bse.both)
    assert 0.9 < results.bse.both / right.bse.both < (2.5 if trend else 1.1)


def test_a_faint_trend_in_a_proxy_of_the_group_is_removed():
    errors = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        (group, post), (age, e) = (
            rng.integers(2, size=(2, 1000)),
            rng.normal(size=(2, 1000)),
        )
        data = pd.DataFrame(
            {"group": group, "post": post, "age": age + 2.5 * group, "e": e}
        )
        data = data.eval("both = group * post").eval(
            "y = both + (0.2 * post + 1) * age + e"
        )
        results = fit(data, "y ~ treat(both) + nuisance(group, post, age)")
        named = "y ~ treat(both) + nuisance(group, post, age, post:age)"
        right = fit(data, named, learner="ols", folds=1)
        errors.append(results.params.both - right.params.both)
    assert np.abs(errors).max() < 0.2  # with no product, the bias is .5


@pytest.mark.parametrize("d", ["above", "I(x > 0.2)", "np.where(x > 0.2, 1, 0)"])
def test_a_threshold_is_refused_and_a_line_works(states, d):
    data = states.eval("y = y / 3 + above + x")
    formula = f"y ~ treat({d}) + nuisance(x, age)"
    with pytest.raises(orthoreg.IdentificationError, match="x decides") as caught:
        fit(data, formula)
    assert all(x in str(caught.value) for x in ("orthoreg.rd", '"lasso"', "0.19"))
    results = fit(data, formula, learner="lasso")
    assert results.params.iloc[0] == pytest.approx(1, abs=0.12)


def test_dask_gives_the_same_numbers_from_a_subsample(monkeypatch):
    frames = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr(adaptive, "_FEWEST", 1200)
    data = draw("steps", n=4000)
    results = fit(data)
    assert near(results)
    spread = fit(frames.from_pandas(data, npartitions=3))
    assert spread.params.d == pytest.approx(results.params.d, rel=1e-7)


def test_401k_agrees_with_the_flexible_literature(real_data):
    case, frame = real_data("401k")
    assert 8300 < orthoreg.plr(case["formula"], frame).fit().params.iloc[0] < 9600


def test_the_study_compares_with_the_true_nuisances():
    for shape in shapes.DESIGNS:
        data, h = shapes._draw(0, shape, "gaussian", 4000, grid=False)
        assert (data.d - 0.8 * h).var() == pytest.approx(1, abs=0.1)
    found = shapes.trial(0, shape="skewed", noise="t5", n=1000, grid=True)
    assert abs(found["error"] - found["oracle_error"]) < found["std_err"]
