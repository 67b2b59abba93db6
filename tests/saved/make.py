"""Write the files of the current saved format, and what they must give when opened.

Run it for each new format, and for a new case. It never replaces a file. It uses
only names that every release has, so an old release can write its own format.
"""

import datetime
import decimal
import json
import lzma
import pickle
import runpy
import sys
import uuid
import warnings
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
import statsmodels
from dateutil import tz
from scipy import sparse
from sklearn.linear_model import LogisticRegression, SGDRegressor
from sklearn.tree import DecisionTreeRegressor

import orthoreg
from orthoreg import OrthoGMM, OrthoSGD, saved
from orthoreg.moments import Cumulant, Custom, Power, Stein
from orthoreg.streaming import Loss

VERSIONS = {
    "python": "{}.{}".format(*sys.version_info),
    "scikit-learn": sklearn.__version__,
    "pandas": pd.__version__,
    "statsmodels": statsmodels.__version__,
}
# What else a file's foreign pickles depend on. Functions hold Python's bytecode.
NEEDS = {
    "stack": ["scikit-learn"],
    "stack_products": ["scikit-learn"],
    "stream_learner": ["scikit-learn"],
    "trees": ["scikit-learn"],
    "classifier": ["scikit-learn"],
    "absorbed_tree": ["scikit-learn"],
    "own_learner": ["scikit-learn"],
    "own_moment": ["python"],
    "several_moments": ["python"],
    "own_transform": ["python"],
    "own_loss": ["python"],
    "subclass": ["pandas", "statsmodels"],
}
LOG = "np.log(units) ~ treat(np.log(price))"


def rows(count):
    """Make rows without a random generator, so that every version makes the same."""
    x, u, e = (np.sin(k * np.arange(count) ** 1.5) for k in (1.0, 2.3, 3.7))
    frame = pd.DataFrame({"x": x, "z": u, "price": 3 + x + np.exp(u)})
    frame["store"] = [f"s{i % 40}" for i in range(count)]
    frame["brand"] = [["own", "rival", "import"][i % 3] for i in range(count)]
    frame["units"] = np.exp(-1.5 * np.log(frame.price) + x**2 + e / 4)
    frame["w"] = np.sin(5.1 * np.arange(count) ** 1.5)
    frame["cheap"] = frame.price < 4
    paris = tz.gettz("Europe/Paris")
    frame["day"] = pd.date_range("2020-03-27", periods=5, tz=paris)[frame.index % 5]
    return frame


def values():
    """Give a value of every plain kind, and dates in every kind of time zone."""
    zones = [zoneinfo.ZoneInfo("Asia/Tokyo"), tz.gettz("Europe/Paris"), tz.tzutc()]
    zones += [tz.tzoffset(None, 3600), datetime.timezone(-datetime.timedelta(hours=5))]
    dates = [pd.date_range("2020-03-28", periods=3, tz=zone) for zone in zones]
    return [
        *dates,
        *(index[2] for index in dates),
        pd.MultiIndex.from_product([["a", "b"], dates[1]], names=["unit", "day"]),
        pd.RangeIndex(3, 9, 2, name="row"),
        pd.DataFrame({"a": [1.5, 2.0], "b": ["x", "y"]}, index=["p", "q"]),
        np.array([["a", 1], [None, 2.5]], dtype=object),
        np.arange(6.0).reshape(2, 3),
        sparse.csr_array(np.eye(3)),
        {"key": (1, "two", b"3", None, True)},
        datetime.date(2020, 1, 2),
        pd.Timestamp("2020-01-02 03:04"),
        pd.Period("2020-03", "M"),
        pd.Interval(0, 1.5),
        decimal.Decimal("1.10"),
        uuid.UUID(int=7),
    ]


class Values:
    def __reduce__(self):
        return saved.reduce(values())


def bounded(params, v, u):
    return np.tanh(v - u @ params)[:, None] * u


class Naming:
    """A caller's moment that holds our objects, and so names their modules."""

    def __init__(self):
        self.held = [Stein(), Power(2), Cumulant(3), Custom(bounded), OrthoGMM]
        self.held += [orthoreg.moments.orthogonality_order, orthoreg.DataError]

    def __call__(self, params, v, u):
        # Naming the package beside `model` makes cloudpickle import orthoreg.model.
        if hasattr(v, "model") and v.model:
            raise orthoreg.OrthoregError
        return bounded(params, v, u)


class Share:
    def memorize_chunk(self, x):
        self.top = float(np.max(x))

    def memorize_finish(self):
        pass

    def transform(self, x):
        return x / self.top


class Gamma(Loss):
    def derivative(self, y, index):
        return 1 - y * np.exp(-index)

    def curvature(self, y, index):
        return y * np.exp(-index)


class Subclass(OrthoGMM):
    pass


def share(x):
    """Stand for `Share` in a formula, as patsy.stateful_transform would."""


share.__patsy_stateful_transform__ = Share


def newer_fits():
    data = rows(600)
    data["checker"] = np.sign(np.sin(9 * data.x * data.w)) + data.price + data.z
    data["treated"] = data.x / 2 + np.sin(7.7 * data.index**1.5) > 0
    data["year"], store = data.index // 40, data.index % 40
    data["law"] = data.year >= np.array([4, 9, 99, 99])[store % 4]
    controls = "nuisance(x, w)"
    yield "default", orthoreg.plr(f"checker ~ treat(price) + {controls}", data).fit()
    model = orthoreg.plr(f"{LOG} + {controls} + absorb(store)", data)
    yield "default_absorbed", model.fit()
    model = orthoreg.plr(f"units ~ treat(price) + {controls}", data, family="poisson")
    yield "family", model.fit()
    yield "by_level", orthoreg.plr(f"{LOG}:C(store) + {controls}", data).fit()
    yield "irm", orthoreg.irm(f"units ~ treat(treated) + {controls}", data).fit()
    yield "did", orthoreg.did("units ~ treat(law)", data, panel=("store", "year")).fit()


def fits():
    data = rows(240)

    def fit(terms, data=data, moment="first", **options):
        return orthoreg.plr(f"{LOG} + {terms}", data).fit(moment=moment, **options)

    controls = "nuisance(bs(x, df=4), C(brand))"
    yield (
        "panel",
        orthoreg.plr(f"{LOG} + {controls} + absorb(store)", data, cluster="store").fit(
            moment=Stein(by="brand")
        ),
    )
    without_rows = fit(f"instrument(z) + {controls}", moment="auto")
    without_rows.remove_data()
    yield "without_rows", without_rows
    stream = OrthoSGD("units ~ treat(price) + nuisance(x)", loss="poisson")
    yield "stream_results", stream.fit(rows(600))
    terms = "center(x), standardize(w), C(brand, Sum), C(day)"
    yield "transforms", fit(f"nuisance({terms})", learner="ols")
    terms = "cr(x, df=4, constraints='center'), cc(w, df=3), cr(w * x, knots=[0])"
    yield "cubic_splines", fit(f"nuisance({terms})")
    terms = "te(cr(x, df=3), cc(w, df=3), constraints='center'), te(cr(x * w, df=3))"
    yield "tensor_splines", fit(f"nuisance({terms})", learner="ridge")
    yield "own_transform", fit("nuisance(share(x))")
    yield "stack", fit("nuisance(x, w)", learner="stack", folds=2)
    learner = {"outcome": "boosting", "treatment": "forest"}
    yield "trees", fit("nuisance(x)", data[:60], learner=learner, folds=2)
    tree = DecisionTreeRegressor(max_depth=2)
    yield "absorbed_tree", fit("nuisance(x) + absorb(store)", learner=tree, folds=2)
    learner = {"outcome": "ols", "treatment": LogisticRegression()}
    model = orthoreg.plr("units ~ treat(cheap) + nuisance(x)", data)
    yield "classifier", model.fit(learner=learner, folds=2)
    yield "constant", orthoreg.plr(LOG, data).fit(learner=tree, folds=2)
    yield "known_noise", fit("nuisance(x)", moment=Power(2, noise_moments={2: 0.03}))
    yield "own_moment", fit("nuisance(x)", moment=Custom(Naming()))
    yield "several_moments", fit("nuisance(x)", moment=["first", Custom(bounded)])
    yield "repeats", fit("instrument(z) + nuisance(x)", n_rep=3)
    hours = pd.date_range("2020-03-25", periods=240, freq="h", tz=data.day.dt.tz)
    hac = {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}}
    yield "time_series", fit("nuisance(x)", data.set_axis(hours), **hac)
    model = orthoreg.plr(
        f"{LOG[:-1]} * brand) + nuisance(x)",
        data.set_index(["store", "day"], drop=False).rename_axis(["a", "b"]),
        cluster=["store", "day"],
        weights="price",
    )
    yield "varying", model.fit()
    if saved.FORMAT_VERSION > 1:
        yield from newer_fits()
    yield "arrays", OrthoGMM(data.units, data[["price"]], data[["x", "w"]]).fit()
    yield "subclass", Subclass.from_formula(f"{LOG} + nuisance(x)", data).fit()


def checkpoints():
    counts = "units ~ treat(price) + nuisance(x)"
    yield "warming", OrthoSGD(counts, loss="poisson").partial_fit(rows(600))
    yield "running", OrthoSGD(counts, loss="poisson").partial_fit(rows(4200))
    yield "own_loss", OrthoSGD(counts, loss=Gamma()).partial_fit(rows(4200))
    model = OrthoSGD(f"{LOG} + nuisance(x)", learner=SGDRegressor())
    yield "own_learner", model.partial_fit(rows(4200))
    model = OrthoSGD(f"{LOG} + nuisance(cr(x, df=3), C(day), brand)")
    yield "warming_labels", model.partial_fit(rows(90).astype({"brand": "category"}))
    model = OrthoSGD("cheap ~ treat(w) + nuisance(cr(x, df=3), brand)", loss="logistic")
    yield "running_logistic", model.partial_fit(rows(4200))
    if saved.FORMAT_VERSION > 1:
        model = OrthoSGD(f"{LOG} + nuisance(x)", cluster="store")
        yield "clustered", model.partial_fit(rows(4200))


def predictions(results):
    new = rows(240)[:3].assign(treated=[True, False, True])
    if results.model.formula is None:
        return results.predict(new[["price"]], controls=new[["x", "w"]])
    return results.predict(new)


READINGS = {
    "params": lambda results: results.params,
    "bse": lambda results: results.bse,
    "resid": lambda results: results.resid[:3],
    "robust_conf_int": lambda results: results.robust_conf_int(),
    "sensitivity": lambda results: results.sensitivity().bounds,
    "momcond": lambda results: results.model.momcond(0.9 * results.params)[:3],
    "predict": predictions,
    "aggregate": lambda results: results.aggregate("event").params,
    "margins": lambda results: results.get_margeff().margeff_se,
}


def read(results, name):
    return np.asarray(READINGS[name](results), dtype=float).ravel().tolist()


def readings(results):
    """Give all the numbers that these results offer."""
    found = {}
    for name in READINGS:
        try:
            found[name] = read(results, name)
        except (orthoreg.OrthoregError, TypeError, AttributeError) as error:
            print(f"  no {name}: {error}")
    return found


def resumed(model):
    return model.partial_fit(rows(900)).results()


def write(folder, name, value, **expected):
    print(name)
    if not list(folder.glob(f"{name}.pickle*")):
        (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(value)))
    if expected and not (path := folder / f"{name}.json").exists():
        results = resumed(value) if expected["kind"] == "checkpoint" else value
        expected["needs"] = {key: VERSIONS[key] for key in NEEDS.get(name, [])}
        expected |= {"notes": results.notes, "numbers": readings(results)}
        path.write_text(json.dumps(expected) + "\n")


def main():
    folder = Path(__file__).parent / f"format-{saved.FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    write(folder, "values", Values())
    for name, results in fits():
        write(folder, name, results, kind="results")
    for name, model in checkpoints():
        write(folder, name, model, kind="checkpoint")
    for path in sorted(folder.parent.glob("cases_*.py")):
        for name, value in runpy.run_path(str(path))["cases"](rows):
            kind = "checkpoint" if isinstance(value, OrthoSGD) else "results"
            write(folder, name, value, kind=kind)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=orthoreg.OrthoregWarning):
        main()
