"""Crossings of labels, codes and calendars that confound, and some that seem to."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import structures
from layouts import grid
from scipy.signal import lfilter

from orthoreg import OrthoregWarning, irm, plr

ALL = structures.FORMULA


def drawn(design):
    return structures.STRUCTURES[design](np.random.default_rng(0), "plr")[0]


def said(res):
    return " ".join(res.notes)


def two_way(frame):
    return smf.ols("y ~ d + C(sku) + week", frame).fit().params["d"]


@pytest.mark.parametrize(
    ("design", "cells"),
    [
        ("shocks", "state:year"),
        ("weekends", "store:weekday of date"),
        ("seasons", "sku:month of date"),
    ],
)
def test_cells_are_absorbed_though_one_member_shows_nothing_alone(design, cells):
    res = plr(ALL, drawn(design)).fit()
    assert f"{cells} shared a confounder" in said(res)
    assert abs(res.params["d"] - 1) < 2.5 * res.bse["d"] < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("stores", [12, 25])
def test_a_new_month_keeps_the_level_of_a_store_that_has_its_own_months(stores):
    rng, frame = np.random.default_rng(0), grid(store=stores, day=730)
    dates = pd.date_range("2024-01-01", periods=730)[frame.day]
    own = rng.normal(size=(stores, 13))[frame.store, dates.month]
    level = 10 * rng.normal(size=stores)[frame.store]
    frame = pd.DataFrame({"store": "store " + frame.store.astype(str), "date": dates})
    frame = structures.confounded(rng, "plr", frame, own, shock=level)
    res = plr(ALL, frame[dates.month != 7]).fit()
    assert "store:month of date shared a confounder" in said(res)
    july = frame[dates.month == 7]
    assert np.std(july.y - res.predict(july)) < 4  # the levels' is 10


def test_fixed_effects_add_up_as_asked_and_a_note_gives_the_term_for_their_cells():
    frame, formula = drawn("shocks"), "y ~ treat(d) + nuisance(C(year)) + absorb(state)"
    res = plr(formula, frame).fit()
    additive = smf.ols("y ~ d + C(year) + state", frame).fit().params["d"]
    assert res.params["d"] == pytest.approx(additive, abs=0.01)
    term = said(res).split("To control for them, add ")[1].split(". ")[0]
    assert plr(f"{formula} + {term}", frame).fit().params["d"] == pytest.approx(1, 0.05)


def test_a_measurement_whose_values_confound_gets_a_warning_with_its_term():
    rng = np.random.default_rng(0)
    store = rng.integers(80, size=2000)
    frame = pd.DataFrame({"area": rng.lognormal(size=80)[store]})
    frame = structures.confounded(rng, "plr", frame, rng.normal(size=80)[store])
    with pytest.warns(OrthoregWarning, match=r"add C\(area\)"):
        plr(ALL, frame).fit()
    assert not plr("y ~ treat(d) + nuisance(I(area))", frame).fit().warnings


def test_a_lasting_price_that_responds_to_past_sales_keeps_its_variation_in_time():
    rng, frame = np.random.default_rng(0), grid(sku=60, week=52)
    u, e = rng.normal(size=(2, 60, 53))
    d = lfilter([0.5], [1, -0.7], u[:, 1:] + e[:, :-1]).ravel() + frame.sku % 7
    frame = frame.assign(d=d, y=d + frame.sku % 7 + e[:, 1:].ravel())
    assert plr(ALL, frame).fit().params["d"] == pytest.approx(two_way(frame), abs=0.01)


def test_a_random_promotion_with_a_dip_after_it_keeps_its_estimate():
    rng, frame = np.random.default_rng(0), grid(sku=60, week=104)
    d = 1.0 * (rng.random((60, 105)) < 0.3)
    demand = lfilter([0.3], [1, -0.8], rng.normal(size=(60, 104)))
    frame["d"] = d[:, 1:].ravel()
    frame["y"] = (d[:, 1:] - 0.4 * d[:, :-1] + demand).ravel()
    frame["y"] += 2 * rng.normal(size=60)[frame.sku]
    dates = pd.date_range("2024-01-01", periods=104, freq="7D")[frame.week]
    res = plr(ALL, frame.assign(week=dates)).fit()
    assert res.params["d"] == pytest.approx(two_way(frame), abs=0.01)


def test_life_cycles_get_a_warning_whose_advice_removes_most_of_the_bias():
    rng, frame = np.random.default_rng(0), grid(sku=50, week=78)
    peak = np.exp(-(((frame.week - rng.uniform(0, 78, 50)[frame.sku]) / 15) ** 2))
    h = rng.normal(size=50)[frame.sku] + 2 * peak.to_numpy()
    frame = structures.confounded(rng, "plr", frame, h)
    with pytest.warns(OrthoregWarning, match="marks each unit and quarter"):
        plain = plr(ALL, frame).fit()
    frame["span"] = 100 * frame.sku + frame.week // 6
    res = plr("y ~ treat(d) + nuisance(week, C(span))", frame).fit()
    assert abs(res.params["d"] - 1) < (plain.params["d"] - 1) / 4


def test_a_dose_whose_effect_builds_up_is_not_reduced_to_its_first_weeks():
    rng, frame = np.random.default_rng(0), grid(sku=60, week=52)
    since = frame.week - rng.integers(10, 60, 60)[frame.sku]
    frame["d"] = rng.uniform(0.5, 2, 60)[frame.sku] * (since >= 0)
    frame["y"] = frame.d * (since + 1).clip(0, 4) / 4 + frame.sku % 7
    frame["y"] += rng.normal(size=len(frame)) / 2
    assert plr(ALL, frame).fit().params["d"] == pytest.approx(two_way(frame), abs=0.02)


def test_lasting_shocks_are_found_though_the_weeks_have_no_effect():
    rng, frame = np.random.default_rng(0), grid(sku=60, week=52)
    u, e = lfilter([0.6], [1, -0.8], rng.normal(size=(2, 60, 52))).reshape(2, -1)
    frame = frame.assign(d=u + frame.sku % 7, y=u + e + 2 * (frame.sku % 7))
    found, asked = (
        plr("y ~ treat(d) + nuisance(week) + absorb(sku)", frame, cluster=x).fit()
        for x in (None, "sku")
    )
    assert found.bse["d"] == pytest.approx(asked.bse["d"], rel=0.05)


def test_counts_find_the_log_of_a_population_that_hardly_moves_within_units():
    rng, frame = np.random.default_rng(1), grid(unit=300, year=10)
    growth = 0.03 * rng.normal(size=300)[frame.unit] * (frame.year - 4.5)
    people = np.exp(rng.normal(9, 1.8, 300)[frame.unit] + growth)
    d = 3 * growth + 0.3 * rng.normal(size=3000)
    frame = frame.assign(people=people, d=d, y=rng.poisson(people * np.exp(d / 5 - 6)))
    formula = "y ~ treat(d) + nuisance(people) + absorb(unit, year)"
    res = plr(formula, frame, family="poisson").fit()
    assert abs(res.params["d"] - 0.2) < 2.5 * res.bse["d"] < 0.04


def test_c_only_marks_a_label_in_a_modifier_and_in_irm():
    rng, frame = np.random.default_rng(0), grid(store=30, brand=3, week=30)
    h = rng.normal(size=(30, 3))[frame.store, frame.brand]
    priced = structures.confounded(rng, "plr", frame, h)
    res = plr("y ~ treat(d):C(brand) + nuisance(store)", priced).fit()
    np.testing.assert_allclose(res.params, 1, atol=0.1)
    treated = structures.confounded(rng, "irm", frame, h / 2)
    labels, marked = (
        irm(f"y ~ treat(d) + nuisance({terms})", treated.astype({"brand": "category"}))
        for terms in ("store, brand", "C(store), C(brand)")
    )
    with warnings.catch_warnings(action="ignore"):
        assert marked.fit().params["d"] == pytest.approx(labels.fit().params["d"], 0.02)


def test_faint_slopes_by_level_are_found_in_many_rows():
    rng, n = np.random.default_rng(0), 150_000
    unit, (x, u, e) = rng.integers(1500, size=n), rng.normal(size=(3, n))
    h = 0.15 * rng.normal(size=1500)[unit] * x
    frame = pd.DataFrame({"unit": unit, "x": x, "d": h + u, "y": 2 * h + u + e})
    res = plr("y ~ treat(d) + nuisance(x) + absorb(unit)", frame).fit()
    assert abs(res.params["d"] - 1) < 2.5 * res.bse["d"] < 0.01
