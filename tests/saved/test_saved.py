import copy
import datetime
import decimal
import io
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeRegressor

import orthoreg
from orthoreg import OrthoregError, saved
from orthoreg.simulation import scanner_data

FORMULA = (
    "logmove ~ treat(np.log(price)) + nuisance(C(brand), bs(week, df=4), halve(feat))"
    " + absorb(store)"
)
READER = """
import pickle, sys, pandas, statsmodels.api
new = pandas.read_pickle("new.pickle")
fits = [statsmodels.api.load(name) for name in sys.argv[1:]]
with open("read.pickle", "wb") as file:
    pickle.dump([(str(fit.summary()), fit.predict(new)) for fit in fits], file)
"""


@pytest.fixture(scope="module")
def sales():
    return scanner_data(8, 30)


def fit(sales, **options):
    def halve(x):
        return x / 2

    return orthoreg.plr(FORMULA, sales, cluster="week").fit(**options)


def test_saved_fits_open_in_a_new_process(sales, tmp_path):
    linear, tree = fit(sales), fit(sales, learner=DecisionTreeRegressor(max_depth=3))
    linear.save(tmp_path / "whole")
    linear.save(str(tmp_path / "small"), remove_data=True)
    (tmp_path / "tree").write_bytes(pickle.dumps(tree))
    new = sales[:9].assign(price=2.0)
    new.to_pickle(tmp_path / "new.pickle")
    command = [sys.executable, "-c", READER, "whole", "small", "tree"]
    subprocess.run(command, cwd=tmp_path, check=True)
    read = pickle.loads((tmp_path / "read.pickle").read_bytes())
    for live, (text, predicted) in zip([linear, linear, tree], read, strict=True):
        assert text == str(live.summary())
        pd.testing.assert_series_equal(predicted, live.predict(new))


def test_whole_fit_keeps_residuals_moment_and_sensitivity(sales):
    live = fit(sales, n_rep=3)
    loaded = copy.deepcopy(live)
    pd.testing.assert_series_equal(loaded.fittedvalues, live.fittedvalues)
    pd.testing.assert_frame_equal(loaded.robust_conf_int(), live.robust_conf_int())
    pd.testing.assert_frame_equal(
        loaded.sensitivity().bounds, live.sensitivity().bounds
    )
    np.testing.assert_array_equal(loaded.model.momcond([1]), live.model.momcond([1]))
    with pytest.raises(OrthoregError, match="Build the model from the data again"):
        loaded.sensitivity(benchmark="brand")


def test_remove_data_keeps_the_summary_and_the_model_that_was_fitted(frame):
    model = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame)
    res = model.fit()
    text = str(res.summary())
    res.remove_data()
    assert res.resid is None
    assert str(res.summary()) == text == str(model.fit().summary())
    assert len(pickle.dumps(res)) < 20_000
    with pytest.raises(OrthoregError, match="remove_data"):
        res.robust_conf_int()


def test_file_names_one_global(sales):
    buffer = io.BytesIO()
    fit(sales).save(buffer)
    codes = [code.name for code, _, _ in pickletools.genops(buffer.getvalue())]
    assert sum("GLOBAL" in name for name in codes) == 1


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
@pytest.mark.parametrize("treatment", ["forest", "boosting", LogisticRegression()])
def test_nonlinear_learners_are_saved_without_our_modules_names(frame, treatment):
    data = frame[:200].assign(d=frame.d > 0)
    learner = {"outcome": "stack", "treatment": treatment}
    live = orthoreg.plr("y ~ treat(d) + nuisance(...)", data).fit(
        learner=learner, folds=2
    )
    content = pickle.dumps(live)
    assert content.count(b"orthoreg.") == content.count(b"orthoreg.saved")
    np.testing.assert_array_equal(
        pickle.loads(content).predict(data), live.predict(data)
    )


def test_newer_format_is_refused(sales, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", saved.FORMAT_VERSION + 1)
        fit(sales).save(tmp_path / "newer")
    with pytest.raises(OrthoregError, match="Upgrade orthoreg"):
        sm.load(tmp_path / "newer")


def test_summary_opens_where_an_outside_learner_cannot(sales):
    live = fit(sales, learner=DecisionTreeRegressor(max_depth=3))
    loaded = pickle.loads(pickle.dumps(live).replace(b"sklearn.", b"nolearn."))
    assert str(loaded.summary()) == str(live.summary())
    with pytest.raises(OrthoregError, match="cannot be loaded here"):
        loaded.predict(sales)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3, 9, 2, name="row"),
        pd.Index(["a", "b", None]),
        pd.Index([("a", 1), ("b", 2)], tupleize_cols=False),
        pd.Index([decimal.Decimal("1.10"), datetime.date(2020, 1, 2)]),
        pd.MultiIndex.from_product([["a", "b"], pd.date_range("2020", periods=2)]),
        pd.date_range("2020-03-28", periods=3, tz="Europe/Paris"),
        pd.to_datetime(["2020-01-01T00:00+02:00"]),
        pd.period_range("2020", periods=3, freq="M"),
        pd.interval_range(0, 3),
        pd.to_timedelta([1, 2], "D"),
    ],
    ids=lambda index: str(index.dtype),
)
def test_labels_survive(index):
    loaded = saved.decode(saved.encode(index))
    pd.testing.assert_index_equal(loaded, index)
    assert saved.decode(saved.encode(list(index.dropna()))) == list(index.dropna())
