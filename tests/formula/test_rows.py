import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from orthoreg import DataError, FormulaError, OrthoregError
from orthoreg.formula import align, factor
from orthoreg.formula.build import resolve

SIMPLE = "sales ~ treat(price) + nuisance(income)"


def test_one_mask_serves_every_role(build, shop):
    for row, name in enumerate(["sales", "income", "brand", "store", "cost"]):
        shop[name] = shop[name].mask(shop.index == row)
    shop.loc[5, "cost"] = 0
    before = shop.copy()
    formula = "sales ~ treat(price) + nuisance(bs(income, df=4)) + absorb(brand)"
    options = {"cluster": "store", "weights": "cost"}
    design, _ = build(formula, shop, subset=shop.index != 6, **options)
    expected, _ = build(formula, shop[7:], **options)
    assert (design.n_given, design.n_missing) == (240, 5)
    assert_array_equal(design.positions, np.arange(7, 240))
    assert_array_equal(design.dense, expected.dense)
    assert_array_equal(design.weights, shop.cost[7:])
    assert_array_equal(design.clusters[0].codes, shop.store[7:] - 1)
    assert "1 row with zero weight" in design.notes[1].text
    pd.testing.assert_frame_equal(shop, before)


def test_losing_most_rows_warns_and_names_the_column(build, shop):
    shop.loc[50:, "income"] = np.nan
    (note,) = build(SIMPLE, shop, missing="drop")[0].notes
    assert note.warning and "income (190)" in note.text


@pytest.mark.parametrize("term", ["x", "I(x**9)", "C(x)", "center(x)"])
@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint8",
        "int64",
        "float16",
        ">f8",
        "Int8",
        "Float32",
        "object",
        "Sparse[float]",
        "int16[pyarrow]",
        "double[pyarrow]",
        Decimal,
    ],
)
def test_any_numeric_dtype_gives_the_float_answer(build, shop, dtype, term):
    formula = f"sales ~ treat(price) + nuisance({term})"
    x = shop.age + 57
    other = x.map(Decimal) if dtype is Decimal else x.astype(dtype)
    if "pyarrow" in str(dtype) or str(dtype)[0] in "IFo":
        x, other = x.mask(x == 90), other.mask(x == 90)
    expected, _ = build(formula, shop.assign(x=x.astype(float)))
    assert_array_equal(build(formula, shop.assign(x=other))[0].dense, expected.dense)


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("brand", ["string", "string[pyarrow]", "category", "large_string[pyarrow]"]),
        ("feat", ["boolean", "bool[pyarrow]", "category"]),
    ],
)
def test_any_label_dtype_gives_the_same_dummies(build, shop, name, dtypes):
    shop[name] = shop[name].astype(object).mask(shop.index == 3, None)
    formula = f"sales ~ treat({name})"
    expected, _ = build(formula, shop.dropna())
    for dtype in [object, *dtypes]:
        design, _ = build(formula, shop.astype({name: dtype}), cluster=name)
        assert design.names == expected.names
        assert_array_equal(design.targets, expected.targets)


def test_long_identifiers_stay_distinct(build, shop):
    shop["id"] = (shop.store + 2**60).astype("Int64").mask(shop.index == 0)
    design, _ = build("sales ~ treat(price) + nuisance(C(id))", shop, cluster="id")
    assert len(design.clusters[0].levels) == 6 and design.dense.shape[1] == 5


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("datetime64[s]"),
        lambda x: x.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        lambda x: x.dt.date,
        lambda x: x.dt.to_period("D"),
        lambda x: x.astype("timestamp[us][pyarrow]"),
        lambda x: x.astype("date32[pyarrow]"),
        lambda x: x - datetime.datetime(1970, 1, 1),
    ],
)
def test_dates_count_in_days(build, shop, convert):
    days = (shop.age + 19_000).mask(shop.index == 0)
    shop["date"] = convert(pd.to_datetime(days, unit="D"))
    design, _ = build(
        "sales ~ treat(price) + nuisance(date, center(date), C(date))", shop
    )
    assert_allclose(design.dense[:, 0], days[1:])
    assert_allclose(design.dense[:, 1], days[1:] - days.mean())
    assert design.dense.shape[1] == 1 + days.nunique()


def test_a_callers_functions_and_constants_are_found(build, shop):
    def double(x):
        return 2 * x

    rate, sizes = 3, pd.Series(np.arange(7.0) ** 2)  # noqa: F841
    formula = "sales ~ treat(double(price)) + nuisance(I(age * rate), store.map(sizes))"
    design, _ = build(formula, shop)
    assert_array_equal(design.treatment[:, 0], double(shop.price))
    assert_array_equal(design.dense.T, [3 * shop.age, shop.store**2])


@pytest.mark.parametrize(
    "term", ["z", "np.log(z)", "I(age * z)", "shop.age", "I(age * s)"]
)
def test_a_callers_rows_are_never_read(build, shop, term):
    z, s = np.ones(len(shop)), shop.cost[:100]  # noqa: F841
    with pytest.raises(FormulaError, match="outside the data"):
        build(f"sales ~ treat(price) + nuisance({term})", shop)


def test_a_function_cannot_change_the_data(build, shop):
    def spoil(x):
        x[:] = 0.0
        return x

    before = shop.copy()
    build("sales ~ treat(price) + nuisance(spoil(income))", shop)
    pd.testing.assert_frame_equal(shop, before)


def test_a_lag_does_not_skip_dropped_rows(build, shop):
    shop.loc[10, "sales"] = np.nan
    design, encoder = build("sales ~ treat(price) + nuisance(price.shift(1))", shop)
    assert_array_equal(design.dense[:, 0], shop.price.shift(1).drop([0, 10]))
    with pytest.raises(DataError, match="depends on other rows"):
        encoder.encode_new(shop)


@pytest.mark.parametrize(
    "term",
    [
        "I(age - age.mean())",
        "I(age / age.max())",
        "pd.qcut(income, 3)",
        "age.rank()",
        "I(income > income.median())",
        "I(age - age.min())",
        "np.cumsum(age)",
    ],
)
def test_a_term_that_reads_other_rows_fits_but_is_not_reused(build, shop, term):
    _, encoder = build(f"sales ~ treat(price) + nuisance({term})", shop)
    with pytest.raises(DataError, match="depends on other rows"):
        encoder.encode(shop[:50])


def test_a_term_may_fill_or_make_missing_values(build, shop):
    shop.loc[:4, "income"] = np.nan
    design, _ = build(
        "sales ~ treat(price) + nuisance(income.fillna(0), income.isna())", shop
    )
    assert design.nobs == 240 and design.dense[:, 1].sum() == 5
    design, _ = build(
        "sales ~ treat(price) + nuisance(np.where(feat, age, np.nan))",
        shop,
        missing="drop",
    )
    assert_array_equal(design.index, shop.index[shop.feat])


@pytest.mark.parametrize(
    "term", ["np.log(x)", "I(x**0.5)", "center(np.log(x))", "bs(np.log(x), df=4)"]
)
def test_undefined_values_are_counted_and_not_dropped(build, shop, term):
    shop["x"] = shop.income.mask(shop.index < 3, -1)
    with pytest.raises(DataError, match=r"undefined .* 3 rows, such as where x is -1"):
        build(f"sales ~ treat(price) + nuisance({term})", shop)


@pytest.mark.parametrize(
    "subset",
    [
        lambda data: data.feat,
        lambda data: data.feat[::-1],
        lambda data: data.feat.tolist(),
        lambda data: data.feat.astype("boolean").where(data.feat),
        lambda data: data.index[data.feat],
        lambda data: list(data.index[data.feat])[::-1],
    ],
)
def test_subset_is_a_mask_or_labels(build, shop, subset):
    shop.index = shop.index[::-1] + 1000
    design, _ = build(SIMPLE, shop, subset=subset(shop))
    assert_array_equal(design.outcome, shop.sales[shop.feat])
    assert design.n_missing == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "none"}, '"drop" or "raise"'),
        ({"cluster": ["store", "brand", "age"]}, "list of two"),
        ({"cluster": ["store", "store"]}, "twice"),
        ({"cluster": "Store"}, "Did you mean store"),
        ({"cluster": np.arange(5)}, "240 rows"),
        ({"weights": "brand"}, "must be numbers"),
        ({"weights": 2.0}, "column name"),
        ({"freq_weights": "cost"}, "pass weights= instead"),
        ({"freq_weights": -np.ones(240)}, "zero or positive"),
        ({"weights": np.zeros(240)}, "240 have zero weight"),
        ({"subset": "price > 2"}, "boolean mask"),
        ({"subset": [True, False]}, "240 rows"),
        ({"subset": np.arange(240) % 2}, "astype"),
        ({"subset": [1, 999]}, "999"),
        ({"subset": np.zeros(240, bool)}, "keeps 0 of the 240"),
    ],
)
def test_a_bad_option_is_refused(build, shop, options, message):
    with pytest.raises(OrthoregError, match=message):
        build(SIMPLE, shop, **options)


def test_clusters_and_weights_may_be_values(build, shop):
    shop["brand"] = pd.Categorical(shop.brand, ["trop", "own", "maid"])
    cluster = [shop.brand[::-1], shop.store.to_numpy()]
    design, _ = build(SIMPLE, shop, cluster=cluster, weights=2 * shop.cost[::-1])
    assert list(design.clusters[0].levels) == ["maid", "own", "trop"]
    assert_array_equal(design.clusters[0].levels[design.clusters[0].codes], shop.brand)
    assert_array_equal(design.clusters[1].codes, shop.store - 1)
    assert_array_equal(design.weights, 2 * shop.cost)


@pytest.mark.parametrize("multi", [False, True])
def test_align_follows_the_rows_kept(build, shop, multi):
    shop = shop.sample(frac=1, random_state=0)
    if multi:
        shop = shop.set_index("brand", append=True).rename_axis(["row", "brand"])
    shop.loc[shop.feat, ["income", "store"]] = np.nan
    design, _ = build(SIMPLE, shop, missing="drop")
    store, kept = shop.store, shop.store.dropna()
    forms = [
        "store",
        store,
        store[::-1],
        store.values,
        list(store),
        kept.values,
        kept[::-1],
    ]
    for values in forms + ([store.swaplevel()] if multi else []):
        assert_array_equal(align(values, shop, design, "folds"), kept)
    both = align(shop[["store", "age"]][::-1], shop, design, "groups")
    assert_array_equal(both[:, 1], shop.age[~shop.feat])


def test_align_refuses_what_it_cannot_match(build, shop):
    design, _ = build(SIMPLE, shop)
    for values, message in [
        (shop.store[1:], "lacks 1 row"),
        (shop.store.mask(shop.index < 2), "missing in 2 rows"),
        (np.arange(7), "7 entries"),
    ]:
        with pytest.raises(DataError, match=message):
            align(values, shop, design, "folds")
    shop.index //= 2
    design, _ = build(SIMPLE, shop)
    assert_array_equal(align(shop.store, shop, design, "folds"), shop.store)
    with pytest.raises(DataError, match="ambiguous"):
        align(shop.store.reset_index(drop=True), shop, design, "folds")


def test_factor_sorts_labels_of_mixed_types():
    found = factor(np.array(["b", 10, 2, "a", 10], dtype=object), "g")
    assert list(found.levels) == [2, 10, "a", "b"]
    assert list(found.codes) == [3, 1, 0, 2, 1]


@pytest.mark.parametrize(
    ("values", "function"),
    [
        ([10001, 10002], lambda x: x.astype(str) == "10001"),
        ([10001, 10002], lambda x: np.log(x) * (x.map(str) == "10001")),
        ([10001, 10002], lambda x: x.map(lambda code: len(str(code)))),
        ([2**60, 2**60 + 1], lambda x: x % 2),
        (np.float32([0.1, 0.2]), lambda x: x == np.float32(0.1).item()),
        (np.float32([0.1, 0.2]), lambda x: x.astype(str) == "0.1"),
        ([Decimal("0.1"), Decimal("0.2")], lambda x: x == Decimal("0.1")),
        (
            [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
            lambda x: x == datetime.date(2020, 1, 1),
        ),
    ],
)
def test_a_function_sees_the_columns_own_type(build, shop, values, function):
    shop["x"] = np.tile(values, 120)
    design, _ = build("sales ~ treat(price) + nuisance(function(x))", shop)
    assert_allclose(design.dense[:, 0], function(shop.x))


@pytest.mark.parametrize(
    "function", [lambda x: x**5, lambda x: np.log(x**5), lambda x: x**5 > 3e23]
)
def test_integers_do_not_overflow_in_a_function(build, shop, function):
    shop["x"] = 1001 * shop.age
    design, _ = build("sales ~ treat(price) + nuisance(function(x))", shop)
    assert_allclose(design.dense[:, 0], function(shop.x.astype(float)))


def test_polars_and_arrow_give_the_design_of_pandas(build, shop):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    shop["store"] = (shop.store + 2**60).astype("Int64").mask(shop.index == 0)
    formula = "sales ~ treat(price) + nuisance(C(store), ...)"
    expected, _ = build(formula, shop, subset=shop.age > 30)
    polars = pl.from_pandas(shop).with_columns(pl.col("brand").cast(pl.Categorical))
    for data in (polars, polars.lazy(), pa.table(shop)):
        design, _ = build(formula, data, subset=polars["age"] > 30)
        assert design.names == expected.names
        assert_array_equal(design.dense, expected.dense)


def test_frequency_weights_repeat_the_rows(build, shop):
    shop["n"] = (shop.age % 4).mask(shop.index == 3)
    formula = "sales ~ treat(center(price)) + nuisance(bs(income, df=5), ...)"
    options = {"weights": "cost", "cluster": "store"}
    design, encoder = build(formula, shop, freq_weights="n", **options)
    long = shop.loc[shop.index.repeat(shop.n.fillna(0))].drop(columns="n")
    expected, _ = build(formula, long, **options)
    assert design.frequencies is None and design.index.equals(long.index)
    for found in (design, encoder.encode(shop)):
        assert_array_equal(found.targets, expected.targets)
        assert_array_equal(found.dense, expected.dense)
        assert_array_equal(found.weights, expected.weights)
    assert_array_equal(align(shop.age[::-1], shop, design, "folds"), long.age)


def test_large_frequencies_are_shared_among_fewer_copies(build, shop, monkeypatch):
    monkeypatch.setattr("orthoreg.formula.build.MAX_REPEATED", 10_000)
    counts = shop.age**5
    design, _ = build(SIMPLE, shop, freq_weights=counts, weights="cost")
    assert design.nobs <= 1000 + len(shop)
    assert_array_equal(np.bincount(design.positions, design.frequencies), counts)
    assert_allclose(np.bincount(design.positions, design.weights), counts * shop.cost)


def test_rows_may_keep_their_frequencies_unrepeated(build, shop):
    counts = shop.age % 4
    design, _ = build(SIMPLE, shop, freq_weights=counts, repeat_rows=False)
    assert_array_equal(design.positions, np.flatnonzero(counts))
    assert_array_equal(design.frequencies, counts[counts > 0])


def test_partitions_repeat_rows_as_the_whole_does(build, shop):
    dd = pytest.importorskip("dask.dataframe")
    from orthoreg.crossfit.distributed.scan import scan

    shop = shop.assign(n=shop.age % 4, w=shop.income**100)[
        ["sales", "price", "income", "n", "w"]
    ]
    formula = "sales ~ treat(center(price)) + nuisance(bs(income, df=5))"
    expected, _ = build(formula, shop, freq_weights="n", weights="w")
    env = patsy.EvalEnvironment([])
    plan = resolve(formula, shop, env, weights="w", freq_weights="n")
    encoder = scan(plan, dd.from_pandas(shop, npartitions=3).to_delayed()).encoder
    found = encoder.encode(shop)
    assert_allclose(found.dense, expected.dense, atol=1e-12)
    assert_allclose(found.targets, expected.targets)
    assert_array_equal(found.weights, expected.weights)
