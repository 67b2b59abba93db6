"""A fit that is saved without its rows holds none, whatever the caller passed in."""

import io
import os
import pickle
import struct
from functools import partial

import numpy as np
import pandas as pd
import patsy
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LassoCV, LinearRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning, saved
from orthoreg.moments import Custom


@pytest.fixture(scope="module")
def data():
    values = np.random.default_rng(0).normal(size=(300, 4))
    return pd.DataFrame(values, columns=["y", "d", "x", "salary"])


def small(res):
    res.save(file := io.BytesIO(), remove_data=True)
    return file.getvalue()


def found_in(content, data):
    """Count the values in a file, as arrays and as pickled floats write them."""
    values = data.to_numpy().ravel()
    return sum(struct.pack(f"{end}d", x) in content for x in values for end in "<>")


def dragging(data):
    column, listed = data.salary.to_numpy(), data.salary.tolist()[:100]
    groups = {i: column[i::30] for i in range(30)}

    class Cap:
        def __init__(self):
            self.rows = data

        def __call__(self, x):
            return np.minimum(x, 2)

    class Rank:
        def memorize_chunk(self, x):
            self.seen = np.sort(x)

        def memorize_finish(self):
            pass

        def transform(self, x):
            return np.searchsorted(self.seen, x)

    return {
        "closure": lambda x: np.minimum(x, data.x.max()),
        "global": eval("lambda x: x + df.x.max()", {"df": data}),
        "default": lambda x, rows=column: x + rows[0],
        "list": lambda x: x + listed[0],
        "groups": lambda x: x + groups[0][0],
        "partial": partial(lambda rows, x: x + rows.mean(), data.salary),
        "object": Cap(),
        "method": Cap().__call__,
        "transform": patsy.stateful_transform(Rank),
    }


@pytest.mark.parametrize("kind", list(dragging(pd.DataFrame({"salary": []}))))
def test_a_function_that_holds_rows_is_left_out_and_named(data, kind):
    capped = dragging(data)[kind]  # noqa: F841
    res = orthoreg.plr("y ~ treat(d) + nuisance(capped(x))", data).fit(learner="ols")
    whole = pickle.loads(pickle.dumps(res))
    res.remove_data()
    with pytest.warns(OrthoregWarning, match="capped"):
        files = small(whole), pickle.dumps(res)
    pd.testing.assert_series_equal(whole.predict(data), res.predict(data))
    for content in files:
        assert found_in(content, data) < 5  # the ends of the treatment's range
        loaded = pickle.loads(pickle.dumps(pickle.loads(content)))
        assert loaded.effect({"d": 0}, {"d": 1}).effect.item() == res.params["d"]
        with pytest.raises(OrthoregError, match=r"capped.*save the whole fit"):
            loaded.predict(data)


def test_a_table_with_a_value_for_each_row_is_left_out(data):
    pay = dict(zip(data.x, data.salary, strict=True))  # noqa: F841
    res = orthoreg.plr("y ~ treat(d) + nuisance(x.map(pay))", data).fit(learner="ols")
    with pytest.warns(OrthoregWarning, match="pay"):
        assert found_in(small(res), data) < 5


def test_constants_are_kept_and_a_moment_is_not_needed(data):
    top, knots = data.x.quantile(0.99), np.linspace(-2, 2, 9)

    def capped(x):
        return np.interp(np.minimum(x, top), knots, knots**3)

    moment = Custom(lambda b, v, u: (v - u @ b)[:, None] * u * data.salary.std())
    model = orthoreg.plr("y ~ treat(d) + nuisance(capped(x))", data)
    content = small(res := model.fit(learner="ols", moment=moment))
    assert found_in(content, data) < 5
    assert pickle.loads(content).predict(data).equals(res.predict(data))


@pytest.mark.filterwarnings("ignore:.*worse than")
@pytest.mark.parametrize(
    "kind", ["neighbours", "by name", "classes", "kernel", "vectors", "function"]
)
def test_a_learner_that_holds_rows_is_left_out(data, kind):
    step = FunctionTransformer(dragging(data)["list"])
    by_name = make_column_transformer(("passthrough", ["x"]))
    learner = {
        "neighbours": make_pipeline(StandardScaler(), KNeighborsRegressor(50)),
        "by name": make_pipeline(by_name, KNeighborsRegressor(50)),
        "classes": {"outcome": "ols", "treatment": KNeighborsClassifier(50)},
        "kernel": KernelRidge(),
        "vectors": SVR(),
        "function": make_pipeline(step, LinearRegression()),
    }[kind]
    rows = data.assign(d=data.d > 0)
    res = orthoreg.plr("y ~ treat(d) + nuisance(x)", rows).fit(learner=learner, folds=2)
    with pytest.warns(OrthoregWarning, match="learner"):
        content = small(res)
    assert found_in(content, data) < 5
    with pytest.raises(OrthoregError, match="may hold rows"):
        pickle.loads(content).predict(rows)


@pytest.mark.filterwarnings("ignore:.*worse than")
@pytest.mark.parametrize(
    "learner",
    [
        "boosting",
        "stack",
        LassoCV(cv=2),
        RandomForestRegressor(3),
        GradientBoostingRegressor(n_estimators=5),
    ],
)
def test_other_learners_are_kept(data, learner):
    res = orthoreg.plr("y ~ treat(d) + nuisance(x)", data).fit(learner=learner, folds=2)
    assert pickle.loads(small(res)).predict(data).equals(res.predict(data))


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs to chown")
@pytest.mark.parametrize("allowed", [True, False])
def test_saving_keeps_the_group_and_the_owner(tmp_path, monkeypatch, allowed):
    def refuse(*args):
        raise PermissionError

    saved.write("earlier", path := tmp_path / "fit")
    os.chown(path, 1234, 4321)
    path.chmod(0o660)
    if not allowed:
        monkeypatch.setattr(os, "chown", refuse)
    saved.write("later", path)
    found = path.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (1234, 4321, 0o660)
    assert pickle.loads(path.read_bytes()) == "later"
    assert os.listdir(tmp_path) == ["fit"]
