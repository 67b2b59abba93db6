"""How a column is stored, named or labelled does not change what it means."""

import io
import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from orthoreg import DataError, FormulaError, OrthoregWarning, OrthoSGD, did, irm, plr

ROW = np.arange(1000)
DATES = pd.Series(pd.Timestamp("2023-12-20") + pd.to_timedelta(ROW * 7 % 200, "D"))
DATED = "y ~ treat(d) + nuisance(x1, when)"
OLS = {"learner": "ols", "folds": 1}


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%b-%y"),
        *("%B %d, %Y", "%a, %d %b %Y", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ"),
    ],
)
def test_text_with_one_reading_is_a_date(build, frame, form):
    found, expected = (
        build(DATED, frame.assign(when=when.mask(ROW == 3)))[0]
        for when in (DATES.dt.strftime(form), DATES)
    )
    assert_array_equal(found.dense, expected.dense)
    assert found.names.control_terms[1].zone is not None


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("nuisance(C(when.dt.month), bs(when, df=4))", {}),
        ("nuisance(I(when > '2024-03-01'))", {}),
        ("nuisance(C(when))", {"cluster": "when"}),
        ("absorb(when)", {}),
        ("nuisance(lag(x1))", {"panel": ("unit", "when"), "cluster": "when"}),
    ],
)
def test_text_dates_serve_wherever_dates_do(frame, term, options):
    frame["unit"] = ROW // 200
    found, expected = (
        plr(f"y ~ treat(d) + {term}", frame.assign(when=when), **options).fit(**OLS)
        for when in (DATES.dt.strftime("%d/%m/%Y"), DATES)
    )
    assert_allclose(found.summary_frame(), expected.summary_frame())


def test_new_rows_are_read_as_the_first_were(frame):
    text, real = (frame.assign(when=x) for x in (DATES.dt.strftime("%d/%m/%Y"), DATES))
    plr(DATED, text).fit(**OLS).save(file := io.BytesIO(), remove_data=True)
    found, early = pickle.loads(file.getvalue()), DATES.dt.day < 12
    expected = plr(DATED, real).fit(**OLS).predict(real[early])
    for rows in (text, real):
        assert_allclose(found.predict(rows[early]), expected)
    with pytest.raises(DataError, match=r"when held dates.*to_datetime"):
        found.predict(frame.assign(when=DATES.dt.strftime("%m/%d/%Y")))


def test_partitions_and_chunks_share_one_reading(frame):
    dd = pytest.importorskip("dask.dataframe")
    real = frame.assign(when=DATES).iloc[np.argsort(DATES.dt.day)].reset_index()
    text = real.assign(when=real.when.dt.strftime("%d/%m/%Y"))
    found = plr(DATED, dd.from_pandas(text, 3)).fit(**OLS)
    assert_allclose(found.params, plr(DATED, real).fit(**OLS).params)
    assert_allclose(*(OrthoSGD(DATED).fit(data).params for data in (text, real)))


def test_text_with_two_readings_is_refused(frame):
    frame["when"] = [f"{1 + i % 12:02}/{1 + i % 7:02}/2024" for i in ROW]
    with pytest.raises(DataError, match=r'when holds dates.*"%d/%m/%Y".*C\(when\)'):
        plr(DATED, frame)
    plr(DATED, frame.assign(when=pd.to_datetime(frame.when, format="%d/%m/%Y")))
    plr(DATED.replace("when", "C(when)"), frame)
    with pytest.raises(DataError, match=r"when holds dates.*na_values=\['unknown'\]"):
        plr(DATED, frame.assign(when=DATES.astype(str).mask(ROW == 5, "unknown")))


@pytest.mark.parametrize("name", ["t", "id", "log_y", "week"])
def test_a_column_means_the_same_under_any_name(frame, name):
    found, expected = (
        plr("y ~ treat(d) + nuisance(...)", frame.assign(**{x: ROW})).fit(**OLS)
        for x in (name, "tick")
    )
    assert found.params.equals(expected.params) and found.bse.equals(expected.bse)


@pytest.mark.parametrize("labels", [("New", "Standard"), ("treated", "control")])
def test_labels_do_not_say_who_is_treated(frame, labels):
    frame = frame.assign(arm=np.where(frame.d > 0, *labels), d=frame.d > 0)

    def fit(term):
        formula = f"y ~ treat({term}) + nuisance(x3)"
        return irm(formula, frame, estimand="att").fit(learner="ols").params

    remedy = f"C(arm, Treatment({labels[1]!r}))"
    with pytest.raises(FormulaError) as caught:
        fit("arm")
    assert remedy in str(caught.value)
    assert_allclose(fit(remedy), fit("d"))


def test_an_arrow_dictionary_keeps_only_an_order_that_was_meant(build, frame):
    pa = pytest.importorskip("pyarrow")
    labels = np.array(["mid", "low", "high"])[ROW % 3]
    frame["size"] = pd.Categorical(labels, ["low", "mid", "high"], ordered=True)
    ordered = pa.Table.from_pandas(frame)
    plain = pa.table({"y": frame.y, "size": pa.array(labels).dictionary_encode()})
    for table, expected in ((ordered, ["mid", "high"]), (plain, ["low", "mid"])):
        for data in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
            names = build("y ~ treat(size)", data)[0].names.treatments
            assert list(names) == [f"size[T.{x}]" for x in expected]


@pytest.mark.parametrize("term", ["nuisance(x1)", "nuisance(n)", "absorb(key)"])
def test_polars_integers_of_128_bits(frame, term):
    pl = pytest.importorskip("polars")
    pytest.importorskip("pyarrow")
    if not hasattr(pl, "Int128"):
        pytest.skip("this polars has no such integers")
    frame = frame.assign(n=ROW % 7, key=ROW % 20)
    wide = pl.from_pandas(frame).with_columns(
        pl.col("n").cast(pl.Int128),
        key=pl.Series([2**100 + i % 20 for i in range(1000)], dtype=pl.Int128),
    )
    wide = wide.with_columns(nested=pl.concat_list("n", "key"))
    fits = (plr(f"y ~ treat(d) + {term}", data).fit(**OLS) for data in (wide, frame))
    assert_allclose(*(fit.params for fit in fits))


def test_the_advice_for_one_treated_unit_works(frame):
    frame = frame.assign(unit=ROW // 40, t=ROW % 40, d=1 * ((ROW >= 20) & (ROW < 40)))
    model = plr("y ~ treat(d) + absorb(unit, t)", frame, cluster="unit")
    with pytest.warns(OrthoregWarning) as caught:
        model.fit(**OLS)
    assert any("orthoreg.did with panel=" in str(x.message) for x in caught)
    assert did("y ~ treat(d)", frame, panel=("unit", "t")).fit().bse.iloc[0] > 0


@pytest.mark.parametrize("name", ["constraints", "logins", "shift", "mean", "np", "C"])
def test_a_columns_name_is_not_read_as_code(build, frame, name):
    formula = "y ~ treat(cr({0}, df=3)) + nuisance(C(x1 > 0), np.abs(x2 * {0}2))"
    found, expected = (
        build(formula.format(x), frame.assign(**{x: frame.d, f"{x}2": frame.x3}))[0]
        for x in (name, "tick")
    )
    assert_array_equal(found.targets, expected.targets)
    assert_array_equal(found.dense, expected.dense)


@pytest.mark.parametrize("gap", [None, "(missing)"])
def test_a_label_that_spells_a_gap_keeps_its_column(build, frame, gap):
    frame["g"] = np.array(["a", "a", "b", "(missing)", gap], object)[ROW % 5]
    design, _ = build("y ~ treat(d) + nuisance(g)", frame, missing="indicate")
    expected = patsy.dmatrix("g", frame.fillna({"g": "(missing)"}))
    assert_array_equal(design.dense, expected[:, 1:])
