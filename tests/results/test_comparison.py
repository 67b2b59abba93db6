"""`orthoreg.table`."""

import shutil
import subprocess

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import orthoreg
from orthoreg import OrthoregError, table
from orthoreg.simulation.staggered import staggered_data

pytestmark = pytest.mark.filterwarnings("ignore:law is adopted at different dates")
HOSTILE = r"[a] *50% & <b>R_2</b> \input{x} #$~^ Δβ ≥ 1"


@pytest.fixture(scope="module")
def data():
    frame = staggered_data()
    frame = frame[frame["unit"] < 200]
    return frame.assign(high=1 * (frame["y"] > frame["y"].median()))


@pytest.fixture(scope="module")
def fits(data):
    formula = "y ~ treat(law) + absorb(unit, year)"
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": data["unit"]}}
    return {
        "TWFE": orthoreg.plr(formula, data, cluster="unit").fit(learner="ols"),
        "DiD": orthoreg.did("y ~ treat(law)", data, panel=("unit", "year")).fit(),
        "OLS": smf.ols("y ~ law + x1 + x2 + C(year)", data).fit(**errors),
    }


def test_cells_and_facts(fits, data):
    frame = table(fits, terms={"law": "Law"}, digits=2, labels={"unit": "Firm"})
    frame = frame.as_frame()
    assert list(frame.columns) == list(fits) and list(frame.index[:2]) == ["Law", ""]
    for name, fit in fits.items():
        stars = "*" * sum(fit.pvalues["law"] < x for x in (0.1, 0.05, 0.01))
        assert frame[name].iloc[0] == f"{fit.params['law']:.2f}{stars}"
        assert frame[name].iloc[1] == f"({fit.bse['law']:.2f})"
    assert list(frame.loc["Fixed effects"]) == ["Firm, year", "Firm, year", "year"]
    assert list(frame.loc["Estimand"]) == ["Slope", "ATT", "OLS"]
    assert list(frame.loc["Controls"]) == ["0", "0", "2"]
    assert list(frame.loc["Learner"]) == ["ols", "none", ""]
    assert set(frame.loc["Clustered by"]) == {"Firm"}
    assert set(frame.loc["Clusters"]) == {"200"}
    assert set(frame.loc["Observations"]) == {f"{len(data):,}"}


def test_terms_are_chosen_ordered_and_joined(fits, data):
    every = table([fits["OLS"], fits["DiD"]], stars=False)
    assert list(every.as_frame().index[:4:2]) == ["law", "Intercept"]
    assert "*" not in str(every)
    chosen = table(fits, terms=["x2", "law"], stars=[0.001]).as_frame()
    assert list(chosen.index[:4:2]) == ["x2", "law"] and chosen.iloc[0, 0] == ""
    other = smf.ols("y ~ C(law)", data).fit()
    joined = table([fits["DiD"], other], terms={"law": "Law", "C(law)[T.1]": "Law"})
    assert joined.as_frame().loc["Law"].all()


def test_a_small_number_does_not_show_as_zero(data):
    fit = smf.ols("I(y / 1e6) ~ law", data).fit()
    cell = table(fit, terms="law", stars=False).as_frame().iloc[0, 0]
    assert float(cell) == pytest.approx(fit.params["law"], rel=0.05)


def test_every_kind_of_results(fits, data):
    logit = orthoreg.plr("high ~ treat(x2)", data, family="binomial").fit()
    arms = orthoreg.irm("high ~ treat(I(unit % 2)) + nuisance(x1)", data)
    arms = arms.fit(learner="lasso")
    rows = data.sample(frac=1, random_state=0)
    kinds = [
        logit,
        logit.get_margeff(),
        arms,
        arms.means(),
        arms.contrast("odds"),
        fits["DiD"].aggregate("event"),
        orthoreg.OrthoSGD("x3 ~ treat(x2) + nuisance(x1)").fit(rows),
        sm.OLS(data["y"].to_numpy(), np.ones(len(data))).fit(),
        smf.mnlogit("I(unit % 3) ~ x1", data).fit(disp=0),
    ]
    frame = table(kinds).as_frame()
    assert list(frame.loc["Estimand"])[1:5] == [
        "Slope, Binomial, marginal effect",
        "ATE",
        "ATE, mean",
        "ATE, odds ratio",
    ]
    assert frame.loc["const", "(8)"].startswith(f"{data['y'].mean():.3f}")
    assert frame.loc["x1 (2)", "(9)"] and frame.loc["event[0]", "(6)"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"terms": ["lawn"]}, "No fit has the term 'lawn'"),
        ({"labels": {"lawn": "Law"}}, "labels names lawn"),
        ({"terms": {"x1": "x", "x2": "x"}}, "different labels"),
        ({"digits": -1}, "digits"),
        ({"stars": [5]}, "stars"),
        ({"fits": []}, "one or more"),
        ({"fits": ["text"]}, "is a str"),
    ],
)
def test_refusals(fits, options, text):
    with pytest.raises(OrthoregError, match=text):
        table(**{"fits": fits} | options)


def test_labels_stay_text(fits):
    found = table({HOSTILE: fits["DiD"]}, labels={"law": HOSTILE, "y": HOSTILE})
    assert str(found).count(HOSTILE) == 3
    assert found._repr_html_().count("&lt;b&gt;R_2") == 3
    assert "<b>" not in found.as_html() and r"\input{" not in found.as_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(fits, tmp_path):
    body = table(fits | {HOSTILE: fits["DiD"]}, labels={"x1": HOSTILE}).as_latex()
    head = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "table.tex").write_text(f"{head}\n{body}\n\\end{{document}}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "table.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1000:]


def test_awkward_statsmodels_results(data):
    x, frame = sm.add_constant(data["x1"].to_numpy()), data.assign(arm=data["unit"] % 3)
    mixed = sm.MixedLM(data["y"].to_numpy(), x, data["year"].to_numpy()).fit()
    emptied = smf.ols("y ~ C(arm) + x1", frame).fit(cov_type="HC1")
    assert emptied.pvalues.notna().all()  # statsmodels keeps what it has computed
    emptied.remove_data()
    counted = smf.glm("y ~ x1", data, freq_weights=np.full(len(data), 2)).fit()
    margins = smf.logit("high ~ x1", data).fit(disp=0).get_margeff()
    fits = [mixed, emptied, counted, margins]
    found = table(fits, terms=["x1", "C(arm)[T.1]"], stars=False).as_frame()
    assert found.loc["x1", "(4)"] == f"{margins.margeff[0]:.3f}"
    assert found.loc["Observations", "(3)"] == f"{2 * len(data):,}"
    assert "Fixed effects" not in found.index
