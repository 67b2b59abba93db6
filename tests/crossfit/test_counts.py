"""Frequency weights too large for each observation to have a row."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import orthoreg

SATURATED = "y ~ treat(d) + nuisance(C(a) * C(b))"


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr("orthoreg.formula.build.SPARE_COPIES", 4000)


def counted(total):
    """Collapse `total` draws. The effect of d is 0.05."""
    sizes = map(range, (5, 3, 2, 2))
    rows = pd.MultiIndex.from_product(sizes, names=list("abdy")).to_frame(index=False)
    confounder = np.sin(rows.a) + 0.3 * rows.b * (rows.a > 2)
    treated, bought = expit(confounder - 1), 0.15 + 0.05 * rows.d + 0.1 * confounder
    chance = np.where(rows.d, treated, 1 - treated)
    chance *= np.where(rows.y, bought, 1 - bought)
    return rows.assign(n=np.random.default_rng(0).multinomial(total, chance / 15))


def test_the_textbook_fit_is_that_of_the_repeated_rows():
    rows = counted(30_000)
    found = orthoreg.plr(SATURATED, rows, freq_weights="n").fit(learner="ols", folds=1)
    long = rows.loc[rows.index.repeat(rows.n)]
    expected = smf.ols("y ~ d + C(a) * C(b)", long).fit(cov_type="HC1")
    assert found.nobs == 30_000
    assert_allclose(found.params["d"], expected.params["d"], 1e-8)
    assert_allclose(found.bse["d"], expected.bse["d"], 1e-8)


@pytest.mark.parametrize("total", [10**5, 10**8])
@pytest.mark.parametrize("learner", ["lasso", "auto"])
def test_the_folds_add_no_noise_however_large_the_counts(total, learner, monkeypatch):
    monkeypatch.setattr("orthoreg.crossfit.group_search.residuals._ROWS", 1000)
    monkeypatch.setattr("orthoreg.models.plr.model.DIAGNOSTIC_ROWS", 1000)
    model = orthoreg.plr(SATURATED, counted(total), freq_weights="n")
    found, expected = model.fit(learner=learner), model.fit(learner="ols", folds=1)
    assert len(found.resid) < 5000 and found.cov_type == "HC1" and not found.warnings
    assert_allclose(found.params, expected.params, atol=0.15 * expected.bse["d"])
    assert_allclose(found.bse, expected.bse, 0.01)


def test_a_row_of_several_observations_is_no_singleton():
    rows = counted(10**6).assign(g=lambda x: x.a)
    rows.loc[0, ["g", "n"]] = 9, 2
    model = orthoreg.plr("y ~ treat(d) + absorb(g)", rows, freq_weights="n")
    assert model.fit(learner="ols").nobs == rows.n.sum()


def test_dask_deals_the_copies_as_memory_does():
    dd, rows = pytest.importorskip("dask.dataframe"), counted(10**6)
    found, expected = (
        orthoreg.plr(SATURATED, x, freq_weights="n").fit(learner="ols")
        for x in (dd.from_pandas(rows, npartitions=3), rows)
    )
    assert_allclose([found.params, found.bse], [expected.params, expected.bse], 1e-9)
