import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.simulation import catalogue_data, scanner_data

REST = "nuisance(C(brand), feat) + absorb(store, week)"
BY_BRAND = "treat(np.log(price)):C(brand)"


@pytest.fixture(scope="module")
def sales():
    sales = scanner_data(10, 20)
    return sales.assign(units=(np.exp(sales["logmove"]) / 100).round() + 1)


def fit(sales, outcome="np.log(units)", treatment=BY_BRAND, rest=REST, **options):
    model = orthoreg.plr(f"{outcome} ~ {treatment} + {rest}", sales, **options)
    return model.fit(learner="ols", folds=1, moment="first")


@pytest.fixture(scope="module")
def res(sales):
    return fit(sales)


def dearer(sales, by=1.1):
    return sales.assign(price=by * sales["price"])


def test_one_elasticity_gives_its_own_interval(sales):
    res = fit(sales, treatment="treat(np.log(price))")
    table = res.scenario(sales, dearer(sales), price="price", alpha=0.1)
    ends = np.append(res.params, res.conf_int(0.1))
    assert list(table.index) == ["outcome", "revenue"]
    assert list(table) == ["before", "after", "change", "ci_lower", "ci_upper"]
    np.testing.assert_allclose(table.iloc[:, 2:], 1.1 ** np.array([ends, ends + 1]) - 1)
    assert "does not allow for" in table.attrs["notes"][-1]


@pytest.mark.parametrize("log", ["np.log", "np.log2", "np.log10", "np.log1p"])
def test_totals_are_those_of_predict_in_levels(sales, log):
    res, after = fit(sales, f"{log}(units)"), dearer(sales)
    table = res.scenario(sales, after, price="price")
    for name, rows in {"before": sales, "after": after}.items():
        units = res.predict(rows, levels=True)
        np.testing.assert_allclose(table[name], [units.sum(), units @ rows["price"]])
    np.testing.assert_allclose(table["change"], table["after"] / table["before"] - 1)


@pytest.mark.parametrize(
    ("outcome", "family"),
    [
        ("logmove", sm.families.Gaussian()),
        ("units", sm.families.Poisson()),
        ("high", sm.families.Binomial()),
        ("high", sm.families.Binomial(sm.families.links.Probit())),
    ],
)
def test_change_and_interval_are_the_delta_method_of_a_glm(sales, outcome, family):
    sales = sales.assign(high=1 * (sales["units"] > sales["units"].median()))
    res = fit(sales, outcome, rest="nuisance(feat)", family=family)
    formula = f"{outcome} ~ np.log(price):C(brand) + C(brand) + feat"
    peer = smf.glm(formula, sales, family=family).fit(cov_type="HC0")
    slopes = peer.params.index.str.contains("price")
    old, new = peer.model.exog, peer.model.exog.copy()
    new[:, slopes] += np.log(1.1) * (sales["brand"].str.get_dummies().to_numpy())

    def change(params):
        before, after = (peer.model.predict(params, x).sum() for x in (old, new))
        return after / before - 1

    gradient = sm.tools.numdiff.approx_fprime(peer.params.to_numpy(), change)
    error = np.sqrt(gradient @ peer.cov_params() @ gradient)
    row = res.scenario(sales, dearer(sales), levels=False).loc["outcome"]
    assert row["change"] == pytest.approx(change(peer.params), rel=1e-5)
    assert row["ci_upper"] - row["ci_lower"] == pytest.approx(3.92 * error, rel=0.15)


def test_groups_are_their_own_scenarios(sales, res):
    sales = sales.assign(region=np.where(sales["store"] > 3, "north", None))
    sales = sales.sample(frac=1, random_state=0).set_index("store", drop=False)
    table = res.scenario(sales, dearer(sales), by=["brand", "region"], price="price")
    rows = sales.query("brand == 'classic' and region == 'north'")
    alone = res.scenario(rows, dearer(rows), price="price")
    np.testing.assert_allclose(table.loc["classic"].loc["north"], alone)
    whole = res.scenario(sales, dearer(sales), price="price")
    sums = table.groupby(level=-1)[["before", "after"]].sum()
    np.testing.assert_allclose(sums, whole[["before", "after"]])


@pytest.mark.parametrize("absorbed", ["store, week", "store:week"])
def test_new_week_is_the_average_week(sales, absorbed):
    res = fit(sales, rest=f"nuisance(feat) + absorb({absorbed})")
    rows = sales.query("week == 1")
    index = np.mean([res.predict(rows.assign(week=w)) for w in range(1, 21)], axis=0)
    units = res.predict(rows, levels=True) * np.exp(index - res.predict(rows))
    both = pd.concat([rows.assign(week=21), rows])
    with pytest.warns(OrthoregWarning, match="30 rows the totals assume an average"):
        table = res.scenario(both, dearer(both), by="week")
    expected = res.predict(rows, levels=True).sum(), units.sum()
    np.testing.assert_allclose(table["before"], expected)


def test_rows_that_the_fit_dropped_are_left_out(sales):
    sales = sales.assign(units=sales["units"] * (sales["store"] != 4))
    res = fit(sales, "units", family="poisson")
    with pytest.warns(OrthoregWarning, match="60 of 600 rows.*their store"):
        table = res.scenario(sales, dearer(sales))
    assert table["before"].item() == pytest.approx(sales["units"].sum())


def test_missing_price_leaves_both_totals(sales, res):
    after = dearer(sales).assign(price=lambda x: x["price"].mask(x.index < 5))
    with pytest.warns(OrthoregWarning, match="5 of 600 rows are left out"):
        table = res.scenario(sales, after, price="price")
    np.testing.assert_allclose(table, res.scenario(sales[5:], after[5:], price="price"))


def test_frequency_weights_count(sales):
    sales = sales.assign(n=1 + sales.index % 3)
    res, long = fit(sales, freq_weights="n"), sales.loc[sales.index.repeat(sales["n"])]
    long = long.drop(columns="n")
    np.testing.assert_allclose(
        res.scenario(sales, dearer(sales)), res.scenario(long, dearer(long))
    )


@pytest.mark.parametrize("name", ["logmove", "q"])
def test_a_column_that_may_hold_logs_is_refused_whatever_its_name(sales, name):
    sales = sales.rename(columns={"logmove": name})
    res, after = fit(sales, name), dearer(sales)
    with pytest.raises(OrthoregError, match=r"levels=True.*levels=False"):
        res.scenario(sales, after)
    undone, plain = (res.scenario(sales, after, levels=x) for x in (True, False))
    expected = res.predict(after, levels=True).sum()
    assert undone["after"].item() == pytest.approx(expected)
    assert plain["before"].item() == pytest.approx(sales[name].sum())
    with pytest.raises(OrthoregError, match="cannot undo"):
        fit(sales, "np.sqrt(units)").scenario(sales, after)


@pytest.fixture(scope="module")
def logged():
    """Columns that were logged beforehand. The elasticity is -2."""
    x, u, e = np.random.default_rng(0).normal(size=(3, 1000))
    lp = 0.2 * (x + u)
    return pd.DataFrame({"x": x, "p": lp, "q": 0.3 * x - 2 * lp + 0.1 * e})


@pytest.mark.parametrize(
    ("columns", "sign"),
    [
        ({"q": lambda x: np.log(np.exp(x.q + 6).round())}, "logs of whole numbers"),
        ({"q": lambda x: x.q + 6, "kg": lambda x: np.exp(x.q)}, "q is the log of kg"),
        ({"q": lambda x: x.q + 6, "usd": lambda x: np.exp(x.p)}, "p is the log of usd"),
    ],
)
def test_values_that_look_like_logs_are_refused(logged, columns, sign):
    rows = logged.assign(**columns)
    res, after = (
        fit(rows, "q", "treat(p)", "nuisance(x)"),
        rows.eval("p = p + log(1.1)"),
    )
    with pytest.raises(OrthoregError, match=f"{sign}.*levels=True"):
        res.scenario(rows, after)
    change = res.scenario(rows, after, levels=True)["change"].item()
    assert change == pytest.approx(1.1**-2 - 1, abs=0.005)


def test_amounts_are_totalled_and_a_doubt_is_told(logged):
    def total(q):
        rows = logged.assign(q=q)
        res = fit(rows, "q", "treat(p)", "nuisance(x)")
        return res.scenario(rows, rows.assign(p=rows.p + 0.1))["before"].item()

    for q in (100 * logged.q + 500, (logged.q + 6).round(2)):
        assert total(q) == pytest.approx(q.sum())
    with pytest.warns(OrthoregWarning, match="levels=False"):
        assert total(logged.q + 6) == pytest.approx(logged.q.sum() + 6000)
    with pytest.warns(
        OrthoregWarning, match="levels=False"
    ):  # as a profit, of both signs
        assert total(logged.q + 0.5) == pytest.approx(logged.q.sum() + 500, rel=0.01)


def test_only_a_treatment_that_the_price_decides_must_move_with_it(logged):
    sku, noise = np.arange(1000) % 20, np.random.default_rng(1).normal(0, 0.1, 1000)
    rows = logged.assign(sku=sku, price=np.exp(logged.p).round(1))

    def scenario(d, price):
        before = rows.assign(d=d, price=price)
        res = fit(before, "q", "treat(d)", "nuisance(x)")
        after = before.assign(d=np.maximum(d, d.median() + 0.01))
        return res.scenario(before, after, price="price", levels=True), res, before

    for advert in (rows.p + noise, 1.0 * (rows.p + noise > 0.1)):
        table, res, before = scenario(advert, rows.price)
        revenue = res.predict(before, levels=True) @ rows.price
        assert table["before"]["revenue"] == pytest.approx(revenue)
    for made in (rows.p, 1 - np.exp(rows.p) / 3):  # a relative price, and a discount
        with pytest.raises(OrthoregError, match="change both"):
            scenario(made, (np.exp(rows.p) * (1 + sku)).round(2))


def test_counts_are_totalled_whatever_their_name(sales):
    sales = sales.assign(logins=sales.index % 4)
    table = fit(sales, "logins").scenario(sales, dearer(sales))
    assert table["before"].item() == pytest.approx(sales["logins"].sum())


def test_with_an_instrument_each_row_keeps_its_own_error():
    z, taste, x, e = np.random.default_rng(1).normal(size=(4, 5000))
    price = np.exp(0.15 * z + 0.15 * taste + 0.1 * x)
    at_one = np.exp(3 + 0.6 * taste + 0.2 * x + 0.2 * e)
    rows = pd.DataFrame({"z": z, "x": x, "price": price, "units": at_one / price**2})
    res = fit(
        rows, treatment="treat(np.log(price))", rest="instrument(z) + nuisance(x)"
    )
    flat = rows.assign(price=1.0, dear=price > 1)
    table = res.scenario(rows.assign(dear=price > 1), flat, by="dear")
    truth = np.bincount(flat["dear"], at_one) / np.bincount(flat["dear"], rows["units"])
    np.testing.assert_allclose(table["change"], truth - 1, atol=0.05)
    ends = (rows["units"] * price**-x for x in res.conf_int().iloc[0])
    ends = [np.bincount(flat["dear"], x) / table["before"] - 1 for x in ends]
    np.testing.assert_allclose(table.iloc[:, 3:], np.sort(ends, 0).T, atol=0.005)
    back = res.scenario(flat[::-1], rows[::-1])[["before", "after"]]
    np.testing.assert_allclose(back, [[at_one.sum(), rows["units"].sum()]], rtol=0.02)
    with pytest.raises(OrthoregError, match="as they occurred"):
        res.scenario(rows[["price", "x"]], flat[["price", "x"]])
    with pytest.raises(OrthoregError, match="Use scenario"):
        res.predict(rows, levels=True)


def test_a_price_outside_the_formula_must_move_with_the_treatment(sales):
    sales = sales.assign(lp=np.log(sales["price"]))
    res, logs = fit(sales, treatment="treat(lp)"), sales.assign(lp=sales["lp"] + 0.1)
    for after in (logs, dearer(sales), dearer(logs, 1.3)):
        with pytest.raises(OrthoregError, match="change both"):
            res.scenario(sales, after, price="price")
    after = dearer(logs, np.exp(0.1))
    direct = fit(sales, treatment="treat(np.log(price))")
    np.testing.assert_allclose(
        *(x.scenario(sales, after, price="price") for x in (res, direct))
    )
    # Advertising has nothing to do with the price, which may well stay.
    sales["ads"] = np.random.default_rng(0).normal(size=len(sales))
    more = sales.assign(ads=sales["ads"] + 0.1)
    table = fit(sales, treatment="treat(ads)").scenario(sales, more, price="price")
    assert table["change"]["revenue"] == pytest.approx(table["change"]["outcome"])


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"feat": 1}, {}, "feat differs"),
        ({"week": 99}, {}, "week differs"),
        ({}, {"by": "bran"}, "Did you mean brand"),
        ({}, {"price": "brand"}, "column of numbers"),
    ],
)
def test_bad_requests_are_refused(sales, res, change, options, words):
    with pytest.raises(OrthoregError, match=words):
        res.scenario(sales, dearer(sales).assign(**change), **options)


def test_unchanged_treatment_warns(sales, res):
    with pytest.warns(OrthoregWarning, match="No treatment differs"):
        res.scenario(sales, sales)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("treatment", ["treat(np.log(price))", "treat(price)"])
def test_price_far_outside_the_range_warns(sales, treatment, family):
    res = fit(sales, "units", treatment, family=family)
    cheap = sales.assign(price=sales["price"].mask(sales.index < 7, 0.05))
    seen = f"{sales['price'].min():g} to {sales['price'].max():g}"
    for call in (
        res.predict,
        *(lambda x, f=f: f(sales, x) for f in (res.effect, res.scenario)),
    ):
        with pytest.warns(
            OrthoregWarning, match=f"7 of 600 rows, price.*{seen}"
        ) as told:
            call(cheap)
        assert [w.filename for w in told] == [__file__]
        for by in (0.8, 1.2):  # warnings are errors
            call(dearer(sales, by))


def test_range_is_the_levels_own(sales, res):
    row = sales[:1].assign(price=sales["price"].max())
    res.predict(row.assign(brand="premium"))
    with pytest.warns(OrthoregWarning, match="for brand 'budget'"):
        res.predict(row.assign(brand="budget"))


def test_zero_is_near_the_smallest_dose(frame):
    frame["d"] = frame["d"].rank(pct=True)
    fit(frame, "y", "treat(d)", "nuisance(x1)").effect({"d": 0}, {"d": 1})


@pytest.fixture(scope="module")
def catalogue():
    data = catalogue_data(3000, 12)
    data.loc[data["sku"] == 7, "price"] = 2.0
    noise = np.random.default_rng(0).normal(0, 0.3, len(data))
    data["units"] = data["expected"] * np.exp(noise)
    formula = (
        "np.log(units) ~ treat(np.log(price)):C(sku) + nuisance(promo) + absorb(week)"
    )
    with warnings.catch_warnings(action="ignore"):
        return data, orthoreg.plr(formula, data).fit(learner="ols", folds=1)


def test_noise_in_thousands_of_effects_does_not_inflate_the_total(catalogue):
    data, res = catalogue
    after = dearer(data, 0.8)
    with pytest.warns(OrthoregWarning, match="left out.*as for sku 7"):
        row = res.scenario(data, after).loc["outcome"]
    truth = np.average(0.8 ** data["elasticity"], weights=data["expected"]) - 1
    plain = res.predict(after, levels=True).sum() / res.predict(data, levels=True).sum()
    assert row["ci_lower"] < truth < row["ci_upper"] < plain - 1


def test_level_without_an_effect_spoils_no_other(catalogue):
    data, res = catalogue
    rows = data.query("sku in (6, 7)")
    assert list(res.effect(rows, dearer(rows))["std_err"].isna()) == list(
        rows["sku"] == 7
    )
    after = rows.assign(price=rows["price"] * np.where(rows["sku"] == 6, 1.1, 1))
    table = res.scenario(rows, after, by="sku")
    np.testing.assert_allclose(table["change"], [1.1 ** res.params.iloc[5] - 1, 0])
    band = res.effect_curve("sku")[["ci_lower", "ci_upper"]]
    np.testing.assert_allclose(band, res.simultaneous_conf_int(), rtol=0.01, atol=0.01)


def test_a_model_of_arrays_has_the_totals_of_its_formula(sales):
    res = fit(sales, "units", "treat(price)", "nuisance(feat)")
    columns = sales["units"], sales[["price"]], sales[["feat"]]
    arrays = orthoreg.OrthoGMM(*columns).fit(learner="ols", folds=1)
    plans = sales[["price"]], dearer(sales)[["price"]]
    found = arrays.scenario(*plans, controls=columns[2], price="price")
    np.testing.assert_allclose(found, res.scenario(sales, dearer(sales), price="price"))
    plain = orthoreg.OrthoGMM(*(x.to_numpy() for x in columns))
    plans = [x.to_numpy() for x in plans]
    table = plain.fit(learner="ols", folds=1).scenario(
        *plans, controls=columns[2].to_numpy(), levels=False
    )
    np.testing.assert_allclose(table, found[:1])
    for call in (lambda: arrays.scenario(*plans), lambda: arrays.predict(plans[0])):
        with pytest.raises(OrthoregError, match="as controls="):
            call()
    with pytest.raises(OrthoregError, match="built from arrays"):
        res.scenario(sales, dearer(sales), controls=columns[2])


def test_a_stream_has_the_totals_of_its_predictions():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 4000))
    rows = pd.DataFrame({"x": x, "t": x / 2 + noise})
    rows["y"] = rng.poisson(np.exp(1 + 0.3 * x - 0.2 * rows["t"]))
    stream = orthoreg.OrthoSGD("y ~ treat(t) + nuisance(x)", loss="poisson")
    res = stream.partial_fit(rows).results()
    plans = rows, rows.assign(t=rows["t"] + 0.1)
    found = res.scenario(*plans).iloc[0]
    np.testing.assert_allclose(found[:2], [res.predict(x).sum() for x in plans], 1e-3)
    np.testing.assert_allclose(found[3:], np.expm1(0.1 * res.conf_int().iloc[0]), 1e-2)
