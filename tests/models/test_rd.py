"""`rd`, against rdrobust itself and known jumps."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from designs import cutoff

import orthoreg
from orthoreg import DataError, IdentificationError, OrthoregError, OrthoregWarning, rd

rdrobust = pytest.importorskip("rdrobust").rdrobust
SENATE = Path(__file__).parents[3] / "shared" / "data" / "rd_senate.csv.gz"
CONTROLS = ["z0", "z1", "z2", "z3"]
FULL = "y ~ treat(d) + nuisance(z0, z1, z2, z3)"


@pytest.fixture(scope="module")
def sharp():
    return cutoff(rows=1500, clusters=100)


def robust(found):
    return found.coef.iat[2, 0], found.se.iat[2, 0]


def numbers(res):
    return res.params.item(), res.bse.item()


@pytest.mark.skipif(not SENATE.exists(), reason="needs the shared data")
def test_the_senate():
    frame = pd.read_csv(SENATE)
    res = rd("vote ~ treat(margin >= 0)", frame, running="margin").fit()
    np.testing.assert_allclose(numbers(res), (7.5065, 1.7413), atol=5e-5)
    np.testing.assert_allclose(res.jumps.iloc[0], (7.4141, 1.4587), atol=5e-5)
    assert res.bandwidth == pytest.approx(17.754, abs=5e-4)


@pytest.mark.parametrize("fuzzy", [False, True])
def test_the_textbook_is_rdrobust_with_linear_controls(fuzzy):
    frame = cutoff(1, 1000, fuzzy, 80).assign(w=lambda x: 1 + x["g"] % 3)
    options = {"cluster": "g", "weights": "w", "kernel": "Epanechnikov", "degree": 2}
    res = rd(FULL, frame.assign(x=frame["x"] + 5), running="x", cutoff=5, **options)
    given = {"cluster": frame["g"], "weights": frame["w"], "kernel": "epa", "p": 2}
    given |= {"covs": frame[CONTROLS], "fuzzy": frame["d"] if fuzzy else None}
    expected = robust(rdrobust(frame["y"], frame["x"], **given))
    np.testing.assert_allclose(numbers(res.fit(learner="ols", folds=1)), expected, 1e-6)


@pytest.mark.parametrize("fuzzy", [False, True])
def test_curved_controls_shorten_the_interval(fuzzy):
    model = rd(FULL, cutoff(2, fuzzy=fuzzy), running="x")
    (coef, error), lines = numbers(model.fit()), model.fit(learner="ols", folds=1)
    assert abs(coef - 1) < 2.5 * error and error < 0.5 * lines.bse.item()


def test_treated_less_untreated_whichever_side_has_the_ties(sharp):
    frame = sharp.assign(x=sharp["x"].round(2))
    frame["y"] += (frame["x"] >= 0) - frame["d"]
    frame["d"] = 1 * (frame["x"] >= 0)
    above = rd("y ~ treat(d)", frame, running="x").fit()
    below = rd("y ~ treat(d)", frame.assign(x=-frame["x"]), running="x").fit()
    opposite = rd("y ~ treat(d)", frame.assign(d=1 - frame["d"]), running="x").fit()
    np.testing.assert_allclose(numbers(above), robust(rdrobust(frame["y"], frame["x"])))
    np.testing.assert_allclose(numbers(below), numbers(above))
    assert opposite.params.item() == -above.params.item()
    assert "sharp" in str(below.summary()) and "Mass points" in " ".join(below.notes)


def test_dates_and_missing_values(sharp):
    when = pd.Timestamp("2024-03-01") + pd.to_timedelta(100 * sharp["x"], "D")
    frame = sharp.assign(when=when.mask(sharp.index < 10))
    res = rd("y ~ treat(d)", frame, running="when", cutoff="2024-03-01").fit()
    plain = rd("y ~ treat(d)", sharp[10:], running="x").fit()
    np.testing.assert_allclose(numbers(res), numbers(plain), 1e-5)
    assert res.bandwidth == pytest.approx(100 * plain.bandwidth, 1e-5)
    with pytest.raises(OrthoregError, match="holds dates"):
        rd("y ~ treat(d)", frame, running="when")


def test_a_control_that_restates_the_running_variable(sharp):
    frame = sharp[["y", "d", "x", "z0"]].assign(share=50 - 50 * sharp["x"])
    res = rd("y ~ treat(d) + nuisance(...)", frame, running="x").fit()
    assert "`...` left out share" in " ".join(res.notes)
    for control in ("share", "I(x**2)"):
        with pytest.raises(IdentificationError, match="restates x"):
            rd(f"y ~ treat(d) + nuisance({control})", frame, running="x")


def test_warnings(sharp):
    later = sharp["z0"] + 1.5 * sharp["d"]
    frame = sharp.assign(later=later, y=sharp["y"] + 2 * later)
    with pytest.warns(OrthoregWarning, match="jumps at the cutoff too"):
        rd("y ~ treat(d) + nuisance(later)", frame, running="x").fit()
    with pytest.warns(OrthoregWarning, match="hardly jumps"):
        rd("y ~ treat(z0 > 0)", sharp, running="x").fit()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"cutoff": 2}, DataError, "above the cutoff of 2 in none"),
        ({"cutoff": 0.3}, IdentificationError, "not at the cutoff"),
        ({"running": None}, OrthoregError, "running="),
        ({"running": "y"}, OrthoregError, "both the outcome"),
        ({"running": "X"}, OrthoregError, "X"),
        ({"bandwidth": 1e-4}, DataError, "wider bandwidth"),
        ({"kernel": "normal"}, OrthoregError, "kernel"),
        ({"cluster": ["g", "d"]}, OrthoregError, "one way"),
        ({"formula": "y ~ treat(d) + absorb(g)"}, OrthoregError, "only treat"),
        ({"formula": "y ~ treat(d) + offset(z0)"}, OrthoregError, "only treat"),
        ({"formula": "y ~ treat(d) * z0"}, OrthoregError, "one treatment"),
    ],
)
def test_refusals(sharp, options, error, text):
    with pytest.raises(error, match=text):
        rd(**{"formula": "y ~ treat(d)", "data": sharp, "running": "x"} | options).fit()


def test_without_rdrobust_the_error_says_how_to_install(sharp, monkeypatch):
    monkeypatch.setitem(sys.modules, "rdrobust", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[rd\]"'):
        rd("y ~ treat(d)", sharp, running="x")


@pytest.mark.parametrize("model", [orthoreg.plr, orthoreg.irm])
def test_other_models_name_rd(sharp, model):
    with pytest.raises(IdentificationError, match=r"orthoreg\.rd with running='x'"):
        model("y ~ treat(d) + nuisance(x, z0)", sharp).fit()


@pytest.mark.parametrize("how", [{}, {"learner": "ols", "folds": 1}])
def test_saved_results_plot_their_own_jump(sharp, how):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    res = rd(FULL, sharp, running="x", cluster="g").fit(**how)
    loaded = pickle.loads(pickle.dumps(res))
    assert str(loaded.summary()) == str(res.summary())
    _, left, right, _ = loaded.plot().axes[0].lines
    assert right.get_ydata()[0] - left.get_ydata()[-1] == pytest.approx(
        res.jumps.iat[0, 0]
    )
    assert orthoreg.table(res).as_frame().loc["Estimand"].item() == "sharp RD"
    pyplot.close("all")


def test_fuzzy_ties_go_with_the_side_that_they_are_treated_as():
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 21, 6000)
    d = 1 * (rng.random(6000) < 0.1 + 0.8 * (x <= 0))
    frame = pd.DataFrame({"x": x, "d": d, "y": d + 0.02 * x + rng.normal(size=6000)})
    res = rd("y ~ treat(d)", frame, running="x").fit()
    assert res.jumps.loc["jump in d", "coef"] == pytest.approx(-0.8, abs=0.1)
    assert "count as below" in " ".join(res.notes)


def test_one_distant_defier_changes_little(sharp):
    frame = sharp.assign(d=sharp["d"].where(sharp["x"] < sharp["x"].max(), 0))
    one, other = (rd(FULL, x, running="x").fit() for x in (sharp, frame))
    assert other.bandwidth == pytest.approx(one.bandwidth, 0.15)
