"""What users bring gives the clean answer, a named cause or a warning."""

import io
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import orthoreg
from orthoreg import (
    DataError,
    FormulaError,
    IdentificationError,
    OrthoregError,
    OrthoregWarning,
)
from orthoreg.formula import matrices

PLAIN = "y ~ treat(d) + nuisance(x1, x2, x3)"
DOTS = "y ~ treat(d) + nuisance(...)"
ROW = np.arange(1000)


def fit(data, formula=DOTS, model=None, **options):
    options = {"learner": "ols", "moment": "first"} | options
    return orthoreg.plr(formula, data, **(model or {})).fit(**options)


def assert_same(found, expected, scale=1.0, rtol=1e-9):
    assert found.nobs == expected.nobs
    assert_allclose(found.params * scale, expected.params, rtol=rtol)
    assert_allclose(found.bse * scale, expected.bse, rtol=rtol)


def assert_near(results, truth=-1.5):
    assert (abs(results.params - truth) < 4 * results.bse).all()
    assert (results.bse < 0.3).all()


# The same answer as from clean data


@pytest.mark.parametrize("folds", [5, "labels"])
def test_missing_values_of_every_kind_share_one_mask(frame, folds):
    frame = frame.assign(
        g=ROW % 50,
        w=1.0 + ROW % 3,
        brand=np.array(["a", "b", "c"], dtype=object)[ROW % 7 % 3],
        date=pd.to_datetime(ROW % 11, unit="D"),
    )
    dirty = frame.astype({"x1": object, "x2": "Float64", "g": "Int64"})
    gaps = {"y": np.nan, "x1": None, "x2": pd.NA, "date": pd.NaT, "g": pd.NA}
    for row, (name, gap) in enumerate((gaps | {"w": np.nan, "brand": None}).items()):
        dirty.loc[row, name] = gap
    dirty = dirty.reindex([*range(500), -1, *range(500, 1000)])  # an empty row
    model = {"cluster": "g", "weights": "w"}
    found, expected = (
        fit(data, model=model, folds=data.g % 4 if folds == "labels" else folds)
        for data in (dirty, frame[7:])
    )
    assert_same(found, expected)
    assert "8 rows" in str(found.summary())
    with pytest.raises(DataError, match=r"y \(2\).*x1 \(2\).*date \(2\)"):
        fit(dirty, model=model | {"missing": "raise"})


def test_gaps_in_an_unused_column_drop_nothing(frame):
    assert_same(fit(frame.assign(other=np.nan), PLAIN), fit(frame))


@pytest.mark.parametrize("term", ["bs(x1, df=5)", "center(x1)", "standardize(x1)"])
def test_a_gap_under_a_transform_drops_its_row_only(frame, term):
    formula = f"y ~ treat(d) + nuisance({term}, x2, x3)"
    dirty = frame.assign(x1=frame.x1.mask(ROW == 0))
    assert_same(fit(dirty, formula), fit(frame[1:], formula))


@pytest.mark.parametrize(
    "dtype",
    ["Int64", "Float64", "double[pyarrow]", object, "float32", "int8", Decimal],
)
def test_numeric_dtypes_fit_as_float64(frame, dtype):
    frame = (8 * frame).round()
    other = frame.map(Decimal) if dtype is Decimal else frame.astype(dtype)
    formula = PLAIN + " + nuisance(I(x1**2), x2:x3)"
    assert_same(fit(other, formula), fit(frame, formula))


@pytest.mark.parametrize(
    "dtype", [object, str, "string", "string[pyarrow]", "category"]
)
def test_text_dtypes_fit_as_dummies(frame, dtype):
    frame["g"] = np.array(["a", "b", "c"])[ROW % 3]
    dummies = pd.get_dummies(frame, drop_first=True, dtype=float)
    assert_same(fit(frame.astype({"g": dtype})), fit(dummies))


@pytest.mark.parametrize("dtype", [bool, "boolean", object])
def test_booleans_are_zeros_and_ones(frame, dtype):
    frame = frame.assign(y=frame.y > 0, d=frame.d > 0)
    found = fit(frame.astype({"y": dtype, "d": dtype}))
    assert list(found.params.index) == ["d[T.True]"]
    assert_same(found, fit(frame.astype(float)))


def test_a_text_treatment_has_an_effect_per_level(frame):
    frame["d"] = np.array(["low", "mid", "top"])[ROW % 3]
    found = fit(frame, folds=ROW % 5)
    assert list(found.params.index) == ["d[T.mid]", "d[T.top]"]
    dummies = pd.get_dummies(frame, drop_first=True, dtype=float)
    formula = "y ~ treat(d_mid, d_top) + nuisance(...)"
    assert_same(found, fit(dummies, formula, folds=ROW % 5))


def test_a_date_is_a_trend_unless_it_is_in_c(frame):
    days = frame.assign(t=ROW % 9)
    dates = frame.assign(t=pd.Timestamp("2024-02-25") + pd.to_timedelta(ROW % 9, "D"))
    for formula in (DOTS, PLAIN + " + nuisance(C(t))"):
        assert_same(fit(dates, formula), fit(days, formula))


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(ROW % 7),
        pd.Index(ROW * 37 % 1000),
        pd.MultiIndex.from_arrays([ROW % 10, ROW // 20]),
    ],
)
def test_residuals_come_back_on_the_index(frame, index):
    frame.loc[0, "y"] = np.nan
    found = fit(frame.set_axis(index))
    assert found.resid.index.equals(index[1:])
    assert found.resid_treatment.index.equals(index[1:])
    assert_array_equal(found.resid, fit(frame).resid)


def test_series_are_aligned_by_index(frame):
    groups = pd.Series(ROW // 20)
    shuffled = groups.sample(frac=1, random_state=0)
    expected = fit(frame.assign(g=groups), model={"cluster": "g"}, folds=ROW // 20 % 5)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": shuffled}}
    assert_same(fit(frame, model={"cluster": shuffled}, folds=shuffled % 5), expected)
    assert_same(fit(frame, folds=shuffled % 5, **options), expected)


@pytest.mark.parametrize(
    "names",
    [
        ["C", "Q", "I"],
        ["treat", "np", "class"],
        ["a b", "цена", "µ"],
        [0, "a'\"\n", "x:y"],
    ],
)
def test_any_column_name_works(frame, names):
    expected = fit(frame)
    frame.columns = ["y", "unit price", *names]
    quoted = ", ".join(f"np.negative(I(Q({name!r})))" for name in names)
    for controls in ("...", quoted):
        formula = f'y ~ treat(Q("unit price")) + nuisance({controls})'
        assert_same(fit(frame, formula), expected)


def test_a_column_called_c_does_not_hide_c(frame):
    found = fit(
        frame.assign(C=ROW % 3, treat=frame.d), "y ~ treat(treat) + nuisance(C(C))"
    )
    assert_same(found, fit(frame.assign(g=ROW % 3), "y ~ treat(d) + nuisance(C(g))"))


@pytest.mark.parametrize(
    "learner", ["ols", "lasso", "ridge", "forest", "boosting", "stack"]
)
@pytest.mark.slow
def test_units_and_origins_do_not_matter(frame, learner):
    # Multiples of 1/1024 survive a shift of 1e9 exactly.
    frame = (frame[:150] * 1024).round() / 1024
    options = {"learner": learner, "folds": 2}
    expected = fit(frame, **options)
    scaled = frame * [1e9, 1e-8, 1e-8, 1e9, 1] + [0, 0, 0, 0, 1e9]
    rtol = 1e-6 if learner in ("ols", "lasso", "ridge") else 0.01
    assert_same(fit(scaled, **options), expected, 1e-17, rtol)
    if learner not in ("stack", "boosting"):
        assert_same(fit(frame + 1e9, **options), expected, 1, rtol)


@pytest.mark.parametrize("by", ["d", "x1", "unit"])
def test_sorted_rows_are_harmless(frame, by):
    frame = frame.assign(unit=ROW % 20, y=frame.y + ROW % 20, d=frame.d + ROW % 20)
    frame["y"] -= 1.5 * frame.unit
    assert_near(fit(frame.sort_values(by), PLAIN + " + nuisance(C(unit))"))


@pytest.mark.parametrize("learner", ["ols", "lasso", "ridge"])
def test_redundant_controls_and_rare_levels_fit(frame, learner):
    rare = np.where(ROW == 0, "rare", np.where(ROW % 2, "odd", "even"))
    frame = frame.assign(g=rare, both=frame.x1 + frame.x2, one=1.0, same="text")
    assert_near(fit(frame, learner=learner))


@pytest.mark.slow
def test_thousands_of_terms_on_fewer_rows_fit(frame):
    noise = np.random.default_rng(1).normal(size=(100, 5000))
    frame = frame[:100].join(pd.DataFrame(noise).add_prefix("n"))
    written = f"y ~ treat(d) + nuisance({' + '.join(frame.columns[2:])})"
    fits = [
        fit(frame, formula, learner="ridge", folds=2) for formula in (written, DOTS)
    ]
    assert_same(*fits)
    assert np.isfinite(fits[0].bse["d"])


def test_a_classifier_gives_probabilities(frame):
    frame["d"] = (frame.d > 0).astype(int)
    classifier = LogisticRegression(C=1e9, tol=1e-10)
    learner = {"outcome": "ols", "treatment": classifier}
    found = fit(frame, learner=learner, folds=ROW % 5)
    chance = cross_val_predict(
        classifier,
        frame[["x1", "x2", "x3"]],
        frame.d,
        cv=PredefinedSplit(ROW % 5),
        method="predict_proba",
    )
    assert_allclose(found.resid_treatment["d"], frame.d - chance[:, 1], atol=1e-5)


@pytest.mark.parametrize("learner", ["lasso", "forest"])
@pytest.mark.slow
def test_the_same_call_gives_the_same_numbers(frame, learner):
    from joblib import parallel_config

    with parallel_config("threading"):
        fits = [fit(frame[:100], learner=learner, folds=2, n_jobs=n) for n in (1, 2)]
    assert_same(*fits, rtol=0)


@pytest.mark.slow
def test_a_saved_result_is_the_same_in_a_new_process(frame, tmp_path):
    results = fit(frame, "y ~ treat(d) + nuisance(bs(x1, df=4), center(x2), C(x3 > 0))")
    results.save(tmp_path / "fit")
    frame[:5].to_pickle(tmp_path / "rows")
    code = (
        "import pickle; load = lambda name: pickle.load(open(name, 'rb'));"
        "fit = load('fit'); found = str(fit.summary()), fit.predict(load('rows'));"
        "pickle.dump(found, open('out', 'wb'))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    summary, predicted = pickle.loads((tmp_path / "out").read_bytes())
    assert summary == str(results.summary())
    assert_array_equal(predicted, results.predict(frame[:5]))


# An error that names the cause


@pytest.mark.parametrize("name", ["y", "d", "x1"])
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda x: f"{x:.2f}".replace(".", ","), r"'-?\d+,\d\d'.*decimal=\",\""),
        (lambda x: f"${x:.2f}", r"'\$-?\d+\.\d\d'.*pd\.to_numeric"),
        (lambda x: f"{x:.0f}%", r"'-?\d+%'.*pd\.to_numeric"),
        (lambda x: "n/a" if x > 2 else x, r"'n/a'.*na_values"),
    ],
)
def test_numbers_stored_as_text(frame, name, write, message):
    frame[name] = frame[name].map(write)
    categories = "" if name == "y" else rf".*C\({name}\)"
    with pytest.raises(
        DataError, match=f"{name} holds numbers .*{message}{categories}"
    ):
        fit(frame)


@pytest.mark.parametrize(
    ("column", "written", "message"),
    [
        ("price", "Price", "Did you mean price"),
        ("price ", "price", r'Q\("price "\)'),
        ("unit price", "unit price", r'Q\("unit price"\)'),
        ("unit price", "unit_price", r'Q\("unit price"\)'),
        ("unit price", "np.log(unit price)", r'Q\("unit price"\)'),
        ("unit.price", "np.log(unit.price)", r'Q\("unit.price"\)'),
        ("unit-price", "unit-price", r'Q\("unit-price"\)'),
        ("price ($)", "price ($)", r'Q\("price \(\$\)"\)'),
        ("price (EUR)", "price (EUR)", r'Q\("price \(EUR\)"\)'),
        ("2024", "2024", r'Q\("2024"\)'),
    ],
)
def test_a_misspelt_or_unquoted_name(frame, column, written, message):
    with pytest.raises(FormulaError, match=message):
        fit(frame.rename(columns={"d": column}), f"y ~ treat({written})")


def test_a_name_in_the_index(frame):
    with pytest.raises(FormulaError, match="reset_index"):
        fit(frame.set_index("x1"), PLAIN)


@pytest.mark.parametrize(
    ("value", "term", "what"),
    [
        (0, "np.log(y)", "infinite"),
        (-1, "np.log(y)", "undefined"),
        (np.inf, "y", "infinite"),
    ],
)
def test_infinite_and_undefined_values(frame, value, term, what):
    frame["y"] = np.exp(frame.y).mask(ROW < 14, value)
    with pytest.raises(DataError, match=f"{what}.* in 14 rows") as caught:
        fit(frame, f"{term} ~ treat(d)")
    assert str(caught.value).startswith(term)


def test_duplicate_names_matter_only_if_used(frame):
    twice = pd.concat([frame, frame.x3], axis=1)
    with pytest.raises(DataError, match="2 columns named 'x3'"):
        fit(twice)
    formula = "y ~ treat(d) + nuisance(x1, x2)"
    assert_same(fit(twice, formula), fit(frame, formula))


@pytest.mark.parametrize(("name", "role"), [("y", "outcome"), ("d", "treatment")])
def test_an_outcome_or_treatment_among_the_controls(frame, name, role):
    with pytest.raises(FormulaError, match=f"{name} is both .*{role} and a control"):
        fit(frame, f"{PLAIN} + nuisance({name})")
    with pytest.raises(OrthoregError, match=f"control twin .*{role} {name}"):
        fit(frame.assign(twin=frame[name]))


@pytest.mark.parametrize(
    ("d", "more", "message"),
    [
        ("1.0", "", "d is constant"),
        ("x1 - 2 * x2", "", "d .*x[12], x[12]"),
        ("g * g", " + absorb(g)", "d .* g "),
        ("g * g", " + nuisance(C(g))", r"d .*C\(g\)"),
        ("2 * other + 1", " + treat(other)", "d, other"),
    ],
)
def test_an_unidentified_treatment_is_refused_before_a_forest(frame, d, more, message):
    frame = frame.assign(g=ROW % 10, other=frame.d)
    frame["d"] = frame.eval(d)
    with pytest.raises(IdentificationError, match=message):
        fit(frame, PLAIN + more, learner="forest")


def test_an_identifier_reached_by_dots(frame):
    with_id = frame.assign(order=[f"A{i}" for i in ROW])
    with pytest.raises(DataError, match=r"order .*nuisance\(\.\.\. - order\)"):
        fit(with_id)
    assert_same(fit(with_id, "y ~ treat(d) + nuisance(... - order)"), fit(frame))


@pytest.mark.parametrize(
    ("rows", "clusters", "message"),
    [
        (1000, 1, "1 cluster"),
        (1000, 3, "3 clusters.* 5 folds"),
        (5, None, "5 .*rows"),
        (1, None, "1 .*row"),
        (0, None, "0 rows"),
    ],
)
def test_too_few_rows_or_clusters(frame, rows, clusters, message):
    model = {"cluster": ROW % clusters} if clusters else {}
    with pytest.raises(OrthoregError, match=message):
        fit(frame[:rows], model=model)


def test_a_text_outcome(frame):
    with pytest.raises(DataError, match=r"numbers or booleans.*I\(y == 'yes'\)"):
        fit(frame.assign(y=np.where(frame.y > 0, "yes", "no")))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"weights": ROW - 3}, {}, "zero or positive.* 3 rows"),
        ({"missing": "ignore"}, {}, '"drop" or "raise"'),
        ({"clusters": "x1"}, {}, "cluster, weights"),
        ({}, {"learner": "xgboost"}, "lasso"),
        ({}, {"moment": "second"}, "kurtosis"),
        ({}, {"cov_type": "robust"}, "HC1"),
        ({}, {"n_folds": 3}, "folds"),
    ],
)
def test_a_bad_option_shows_what_is_allowed(frame, model, options, message):
    with pytest.raises(OrthoregError, match=message):
        fit(frame, model=model, **options)


def test_a_design_too_large_for_memory(frame, monkeypatch):
    monkeypatch.setattr(matrices, "memory", lambda: 10**6)
    with pytest.raises(DataError, match=r"GB.*absorb\(\).*Dask"):
        fit(frame.assign(g=ROW % 150), PLAIN + " + nuisance(C(g))")


# A warning


def assert_warns(message, *args, **options):
    with pytest.warns(OrthoregWarning) as caught:
        results = fit(*args, **options)
    (text,) = (str(w.message) for w in caught if message in str(w.message))
    assert text in results.notes


@pytest.mark.parametrize(
    "use", ["nuisance(g)", "absorb(g)", "treat(d):C(g)", "nuisance(I(g == 'own'))"]
)
def test_labels_that_differ_by_case_or_spaces(frame, use):
    frame["g"] = np.array(["Tropicana", "tropicana ", "own"])[ROW % 3]
    assert_warns("'tropicana '", frame, f"{PLAIN} + {use}")


def test_few_clusters_with_normal_intervals(frame):
    assert_warns("few clusters", frame, model={"cluster": ROW % 6}, use_t=False)


def test_a_weak_instrument(frame):
    frame["z"] = np.random.default_rng(1).normal(size=1000)
    assert_warns("weak", frame, PLAIN + " + instrument(z)")


def test_a_weak_moment(frame):
    assert_warns("identif", frame, moment="kurtosis")


def test_almost_no_treatment_variation(frame):
    frame["d"] = frame.x1 + frame.x2 + 1e-3 * frame.d
    assert_warns("variation", frame)


def test_folds_that_hold_out_whole_levels(frame):
    state = ROW // 20
    folds = np.where(state < 40, state % 5, ROW % 5)
    formula = PLAIN + " + nuisance(C(state))"
    data, absorbed = frame.assign(state=state), PLAIN + " + absorb(state)"
    found, expected = (
        orthoreg.plr(text, data).fit(learner="lasso", folds=folds)
        for text in (formula, absorbed)
    )
    np.testing.assert_allclose(found.params, expected.params)


# Tables as people and spreadsheets save them

PRICING = "np.log(units) ~ treat(np.log(price)) + nuisance(...)"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(2)
    price = rng.uniform(1, 3, 120).round(2)
    return pd.DataFrame(
        {
            "brand": rng.choice(["Own", "Maid", "Trop"], 120),
            "promo": rng.choice(["no", "yes"], 120),
            "units": (3000 * price**-2 * rng.lognormal(0, 0.2, 120)).astype(int),
            "price": price,
            "week": np.arange(120) // 4,
        }
    )


def csv(table, **options):
    return table.to_csv(**{"index": False} | options)


def read(text, **options):
    return pd.read_csv(io.BytesIO(text.encode()), **options)


def styled(table, name, write):
    return csv(table.assign(**{name: table[name].map(write)}))


def one_cell(table, name, value):
    return csv(
        table.assign(**{name: table[name].astype(object).mask(table.index == 5, value)})
    )


def totals(*parts):
    return "".join(f"Total,no,{part.units.sum()},2,0\n" for part in parts)


def dots_for_thousands(x):
    return f"{x:,}".replace(",", ".")


@pytest.mark.parametrize(
    "write",
    [
        lambda t: "\ufeff" + csv(t, lineterminator="\r\n"),
        lambda t: csv(t, index=True),
        lambda t: csv(read(csv(t, index=True)), index=True),
        lambda t: csv(t, lineterminator="\n").replace("\n", ",,\n"),
        lambda t: csv(t) + ",,,,\n,,,,\n",
        lambda t: csv(t, quoting=1),
        lambda t: styled(t, "promo", {"yes": "TRUE", "no": "FALSE"}.get) + ",,,,\n",
    ],
)
def test_a_saved_table_gives_the_clean_answer(table, write):
    assert_same(fit(read(write(table)), PRICING), fit(table, PRICING))


def test_a_workbook_gives_the_clean_answer_or_the_cause(table):
    pytest.importorskip("openpyxl")
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * table.week, "D")
    book = io.BytesIO()
    table.assign(week=dates).to_excel(book, startrow=2, startcol=1)
    assert_same(fit(pd.read_excel(book, header=2), PRICING), fit(table, PRICING))
    with pytest.raises(FormulaError, match=r"title.*skiprows"):
        fit(pd.read_excel(book), PRICING)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda t: csv(t, sep=";"), "sep=';'.*'brand;promo;units;price;week'"),
        (lambda t: csv(t, sep=";", decimal=","), "sep=';'"),
        (lambda t: csv(t, sep="\t"), r"sep='\\t'"),
        (lambda t: "sep=;\n" + csv(t, sep=";"), "skiprows=1"),
        (lambda t: "Sales report\n" + csv(t), "title.*skiprows.*'Sales report'"),
        (lambda t: "Sales report,,,,\n,,,,\n" + csv(t), "title.*skiprows"),
        (lambda t: csv(t, header=False), "header"),
        (lambda t: csv(t).replace(",", ", "), r'Q\(" units"\)'),
        (lambda t: csv(t) + csv(t), "header is repeated"),
        (lambda t: csv(t, decimal=","), 'price .*decimal=","'),
        (lambda t: styled(t, "units", "{:,}".format), "units .*thousands=','"),
        (
            lambda t: styled(t, "units", lambda x: f"{x:,}".replace(",", " ")),
            "thousands=' '",
        ),
        (lambda t: styled(t, "price", "{:.2f} €".format), "price .*'€'"),
        (lambda t: styled(t, "price", "{:.2f} PLN".format), "price .*'PLN'"),
        (lambda t: styled(t, "week", "({})".format), "week .*negative number"),
        (lambda t: styled(t, "week", "{} weeks".format), "week holds numbers"),
        (lambda t: styled(t, "week", lambda x: f"−{x}"), "negative number"),
        (lambda t: one_cell(t, "week", " "), "week .*' '.*na_values"),
        (lambda t: one_cell(t, "price", "#DIV/0!"), "price .*#DIV/0!.*na_values"),
        (lambda t: csv(t.assign(notes=None)), r"notes .*\(\.\.\. - notes\)"),
        (lambda t: one_cell(t.assign(notes=None), "notes", "ok"), r"\.\.\. - notes"),
    ],
)
def test_a_misread_table_names_the_cause(table, write, message):
    with pytest.raises(OrthoregError, match=message):
        fit(read(write(table)), PRICING)


@pytest.mark.parametrize(
    ("use", "labels"),
    [
        ("absorb(g)", ["01234", "98765", "55555"]),
        ("nuisance(C(g))", ["2024-01-01", "2024-01-08", "2024-01-15"]),
        ("nuisance(g)", ["64 oz", "96 oz", "128 oz"]),
        ("nuisance(g)", ["A+", "A-", "A*"]),
        ("nuisance(g)", ["Total", "Shell", "Esso"]),
        ("nuisance(g)", ["F", "M", "N"]),
        ("nuisance(g)", ["Y", "T", "N"]),
        ("nuisance(C(g))", ["AA", "Aa", "aa"]),
        ("nuisance(g)", ["+", "-", "null"]),
        ("absorb(g)", ["01", "001", "1"]),
        ("absorb(g)", ["1 11", "11 1", "111"]),
    ],
)
def test_sound_labels_pass_without_a_warning(frame, use, labels):
    expected = fit(frame.assign(g=np.array(list("abc"))[ROW % 3]), f"{PLAIN} + {use}")
    assert_same(
        fit(frame.assign(g=np.array(labels)[ROW % 3]), f"{PLAIN} + {use}"), expected
    )


@pytest.mark.parametrize("term", ["I(g == 1)", "I(g > '1')", "np.where(g == 1, x1, 0)"])
def test_a_comparison_does_not_hide_numbers_stored_as_text(frame, term):
    frame["g"] = np.array(["1", "2", "10", "?"])[ROW % 4]
    with pytest.raises(DataError, match="g holds numbers stored as text"):
        fit(frame, f"{PLAIN} + nuisance({term})")


def test_thousands_dots_beside_decimal_commas_are_not_taken_for_decimals(table):
    text = csv(
        table.assign(units=table.units.map(dots_for_thousands)), sep=";", decimal=","
    )
    with pytest.raises(DataError, match=r'thousands="\."'):
        fit(read(text, sep=";", decimal=","), PRICING)
    data = read(text, sep=";", decimal=",", thousands=".")
    assert_same(fit(data, PRICING), fit(table, PRICING))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda t: styled(t, "units", dots_for_thousands), 'thousands="."'),
        (lambda t: one_cell(t, "brand", "<b>Own</b>&nbsp;"), "'Own'"),
        (lambda t: one_cell(t, "brand", "**Own**"), "'Own'"),
        (lambda t: one_cell(t, "brand", "OWN"), "'Own'"),
        (lambda t: one_cell(t, "brand", "Own."), "'Own'"),
        (lambda t: one_cell(t, "brand", "\uff2f\uff57\uff4e"), "'Own'"),
        (lambda t: one_cell(t, "brand", "Own\u200b"), "'Own'"),
        (
            lambda t: one_cell(t, "week", None) + f"Own,no,{t.units.sum()},2,0\n",
            "totals",
        ),
        (lambda t: one_cell(t, "brand", " "), "missing value"),
        (lambda t: one_cell(t, "week", -999), "-999"),
        (lambda t: csv(t) + f"Own,no,{t.units.sum()},2,0\n", "totals"),
        (lambda t: csv(t) + totals(t[:60], t[60:], t), "totals"),
    ],
)
def test_a_doubtful_table_warns(table, write, message):
    assert_warns(message, read(write(table)), PRICING)


@pytest.mark.parametrize("label", ["Average", "Total"])
def test_a_label_in_an_unused_column_changes_nothing(frame, label):
    assert_same(fit(frame.assign(g=["Good"] * 999 + [label]), PLAIN), fit(frame))


# Columns that are not what they seem


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ treat(g)",
        "g ~ treat(d)",
        "y ~ treat(d) + nuisance(g)",
        "y ~ treat(np.log1p(g))",
    ],
)
def test_numbers_with_stata_value_labels(frame, formula):
    file = io.BytesIO()
    frame["g"] = ROW % 21
    frame.to_stata(file, value_labels={"g": {0: "none"}}, write_index=False)
    with pytest.raises(DataError, match=r"g mixes.*convert_categoricals=False"):
        fit(pd.read_stata(io.BytesIO(file.getvalue())), formula)
    plain = pd.read_stata(io.BytesIO(file.getvalue()), convert_categoricals=False)
    assert_same(fit(plain, formula), fit(frame, formula))


def test_value_labels_in_a_comparison_warn_and_in_c_do_not(frame):
    frame["g"] = pd.Categorical(ROW % 4).rename_categories({0: "none"})
    assert_warns("convert_categoricals", frame, f"{PLAIN} + nuisance(I(g == 0))")
    formula = f"{PLAIN} + nuisance(C(g))"
    assert_same(fit(frame, formula), fit(frame.assign(g=ROW % 4), formula))


@pytest.mark.parametrize("term", ["cr(d, df=3)", "cc(d, df=3)"])
def test_a_natural_spline_of_the_treatment_leaves_out_the_constant(frame, term):
    centred = term.replace(")", ", constraints='center')")
    found, expected = (
        fit(frame, f"y ~ treat({x}) + nuisance(...)") for x in (term, centred)
    )
    assert_same(found, expected)


@pytest.mark.parametrize("scale", [1e-300, 1e-200, 1e200, 1e300])
def test_the_scale_of_weights_does_not_matter(frame, scale):
    found, expected = (
        fit(frame, model={"weights": (1 + ROW % 3) * x}) for x in (scale, 1.0)
    )
    assert_same(found, expected)


def test_counts_give_the_uncollapsed_fit(frame):
    long = frame.loc[frame.index.repeat(ROW % 4)]
    found = fit(frame.assign(n=ROW % 4), model={"freq_weights": "n"}, learner="lasso")
    assert_same(found, fit(long, learner="lasso"))
