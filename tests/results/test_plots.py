import io
import sys

import numpy as np
import pytest
import statsmodels.formula.api as smf

import orthoreg
from orthoreg import OrthoregError

pyplot = pytest.importorskip("matplotlib.pyplot")
pyplot.switch_backend("agg")
FORMULA = "y ~ treat(d, x3) + nuisance(x1, x2)"


@pytest.fixture
def res(frame):
    yield orthoreg.plr(FORMULA, frame).fit(learner="lasso")
    pyplot.close("all")


def test_diagnostics_draw_the_fitted_slope(res):
    figure = res.plot_diagnostics("x3")
    x, y = figure.axes[2].lines[-1].get_data()
    assert len(figure.axes) == 4
    assert np.polyfit(x, y, 1)[0] == pytest.approx(res.params["x3"])
    with pytest.raises(OrthoregError, match="They are d, x3"):
        res.plot_diagnostics("price")


def test_coefficient_plot_shows_our_effects_beside_ols(res, frame):
    ols = smf.ols("y ~ d + x1", frame).fit(learner="lasso")
    figure = orthoreg.plot_coefficients({"ours": res, r"$\bad$": ols})
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["d", "x3"]
    assert axes.containers[1].lines[0].get_xdata()[0] == ols.params["d"]
    figure.savefig(io.BytesIO())


def test_contour_plot_marks_the_robustness_value(res):
    analysis = res.sensitivity(benchmark="x2")
    lines = {line.get_label(): line for line in analysis.plot().axes[0].lines}
    assert "as strong as x2" in lines
    marked = lines["robustness value"].get_xydata()
    np.testing.assert_allclose(marked, analysis.robustness_value["d"])


def test_missing_matplotlib_names_the_command(res, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.pyplot", None)
        with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
            res.plot_diagnostics()
