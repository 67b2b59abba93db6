"""plr's warning of staggered adoption."""

import warnings

import numpy as np
import pandas as pd
import pytest

import orthoreg

TWO_WAY = "absorb(state, year)"
STATE, YEAR = np.indices((60, 12)).reshape(2, -1)
DATES = np.array([2, 5, 9, 99])[STATE % 4]


def frame(law):
    x, noise = np.random.default_rng(0).normal(size=(2, len(law)))
    columns = {"state": STATE, "year": YEAR, "region": STATE % 3, "x": x}
    return pd.DataFrame(columns).assign(law=law, y=law + noise)


def warns(data, effects=TWO_WAY, **options):
    model = orthoreg.plr(f"y ~ treat(law) + nuisance(x) + {effects}", data, **options)
    with warnings.catch_warnings(action="ignore"):
        return "did()" in str(model.fit(learner="ols").warnings)


@pytest.mark.parametrize(
    "effects",
    [
        TWO_WAY,
        "absorb(year, state)",
        "nuisance(C(state), C(year))",
        "nuisance(C(year)) + absorb(state)",
        "absorb(state, region:year)",
        "absorb(state[year], year)",
    ],
)
def test_it_warns_however_the_effects_are_written(effects):
    assert warns(frame(YEAR >= DATES), effects)


def test_it_warns_with_gaps_a_repeal_a_panel_and_other_codes():
    data = frame(YEAR >= DATES)
    assert warns(data.sample(frac=0.7, random_state=0), panel=("state", "year"))
    assert warns(frame((YEAR >= DATES) & ~((STATE == 0) & (YEAR > 9))))
    assert warns(data.assign(law=1 + data["law"]))


def test_it_warns_on_dask():
    dd = pytest.importorskip("dask.dataframe")
    assert warns(dd.from_pandas(frame(1 * (YEAR >= DATES)), 3))


@pytest.mark.parametrize(
    "effects", [TWO_WAY, "absorb(state, region:year)", "absorb(state, year, age)"]
)
def test_one_date_of_adoption_is_no_alarm_even_with_gaps(effects):
    data = frame((YEAR >= 5) & (STATE >= 40)).assign(age=YEAR + STATE % 7)
    assert not warns(data, effects)
    assert not warns(data.sample(frac=0.7, random_state=0), effects)


@pytest.mark.parametrize(
    "law",
    [
        np.random.default_rng(0).random(len(YEAR)) < 0.3,
        (YEAR >= DATES) & (YEAR < DATES + 3),
        np.maximum(YEAR - DATES, 0),
    ],
    ids=["on and off", "for three years", "a dose"],
)
def test_other_treatments_are_no_alarm(law):
    assert not warns(frame(law))


def test_one_way_effects_are_no_alarm():
    assert not warns(frame(YEAR >= DATES), "absorb(state)")
