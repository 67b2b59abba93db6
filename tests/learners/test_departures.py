"""The gaps between controls that move together."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from structures import FORMULA, build, rivals

import orthoreg
from orthoreg.learners.base import Block
from orthoreg.learners.departures import Departures


def found(x):
    block = Block.of(np.asfortranarray(x))
    gaps = Departures.of(block, np.arange(x.shape[1]))
    return gaps, gaps and gaps.values(block)


def best_match(values, wanted):
    return np.abs(np.corrcoef(values, wanted)[-1, :-1]).max()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_pair_has_one_which_is_its_difference_in_any_units(sign):
    a, gap, other = np.random.default_rng(0).normal(size=(3, 2000))
    gaps, values = found(np.c_[other, a, 5 + sign * 1000 * (a + gap / 10)])
    assert gaps.columns.tolist() == [1, 2] and len(values) == 1
    assert best_match(values, gap) > 0.99


def test_a_pair_in_one_unit_has_its_plain_difference_so_that_a_cutoff_stays_sharp():
    a, gap = np.random.default_rng(0).normal(size=(2, 2000))
    b = 1.05 * a + gap / 10
    assert best_match(found(np.c_[a, b])[1], b - a) == pytest.approx(1)


def test_a_series_has_each_of_its_changes():
    steps = np.random.default_rng(0).normal(size=(12, 2000))
    _, values = found((10 * steps[0] + steps[1:].cumsum(axis=0)).T)
    assert min(best_match(values, step) for step in steps[2:]) > 0.99


def test_a_group_has_each_members_distance_from_their_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 6)) / 10
    _, values = found(x)
    assert min(best_match(values, own) for own in x.T - x.mean(axis=1)) > 0.98


def test_loose_controls_copies_constants_and_dummies_have_none():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 5))
    dummies = np.eye(4)[rng.integers(4, size=500)]
    for more in (x[:, :0], 3 * x[:, :1], np.ones(500), dummies):
        assert found(np.c_[x, more])[0] is None


@pytest.mark.parametrize("model", ["plr", "irm"])
@pytest.mark.parametrize("design", ["rivals", "history", "ratings"])
def test_a_curve_in_a_gap_leaves_no_bias(design, model):
    fit = build(design, model, 0).fit()
    assert abs(fit.params.iloc[0] - 1) < 2.5 * fit.bse.iloc[0] < 0.35


def test_such_a_fit_is_the_same_on_dask_and_can_be_saved(tmp_path):
    frame, new = (rivals(np.random.default_rng(seed), "plr")[0] for seed in (0, 1))
    fit = orthoreg.plr(FORMULA, frame).fit()
    other = orthoreg.plr(FORMULA, dd.from_pandas(frame, npartitions=3)).fit()
    assert abs(other.params.d - fit.params.d) < 0.1 * fit.bse.d
    fit.save(tmp_path / "fit")
    predicted = type(fit).load(tmp_path / "fit").predict(new)
    pd.testing.assert_series_equal(predicted, fit.predict(new))
    assert np.std(new.y - predicted) < 1.4  # the noise's is 1, and lines leave 2


def test_a_treatment_that_a_gap_decides_is_refused_by_both_names():
    frame = rivals(np.random.default_rng(0), "plr")[0].eval("d = x0 > x1")
    with pytest.raises(orthoreg.IdentificationError, match="function of x0, x1"):
        orthoreg.plr(FORMULA, frame).fit()
