"""Every model with every covariance, weight and backend, as docs/limits.md says.

Each model is fitted where it equals a regression, which statsmodels fits too.
"""

import re
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.stats.sandwich_covariance import S_crosssection, S_hac_groupsum

import orthoreg
from orthoreg import OrthoregError

DOCS = Path(__file__).parents[1] / "docs"
UNITS, CLUSTERS, PERIODS, ADOPTION, LAGS = 240, 50, 20, 12, 3
PANEL = ("unit", "t")
OWN = runpy.run_path(str(DOCS / "examples" / "first_differences.py"))

# By model: the heading of its column in the table, its formula, and the regression.
MODELS = {
    "plr": ("`plr`", "y ~ treat(d) + nuisance(x)", "y ~ d + x"),
    "family": ("family", "n ~ treat(d) + nuisance(x)", "n ~ d + x"),
    "levels": ("level", "y ~ treat(d):C(sku) + nuisance(x)", "y ~ C(sku) / d + x"),
    "irm": ("`irm`", "y ~ treat(on)", "y ~ on"),
    "did": ("`did`", "y ~ treat(law)", "change ~ adopts"),
    "stream": ("Streams", "y ~ treat(d) + nuisance(x)", "y ~ d + x"),
    "own": ("`plr`", "y ~ treat(d) + nuisance(x)", "I(y - y0) ~ I(d - d0) + x"),
}
# By covariance: its row in the table, and the options of the model and of the fit.
RAW = {"use_correction": False}
COVARIANCES = {
    "HC0": ("Independent rows", {}, {"cov_type": "HC0"}),
    "HC1": ("Independent rows", {}, {"cov_type": "HC1"}),
    "one way": ("Clusters, one way", {"cluster": "g"}, {"cov_kwds": RAW}),
    "two ways": ("Clusters, two ways", {"cluster": ["g", "h"]}, {"cov_kwds": RAW}),
    "CR3": ("CR3", {"cluster": "g"}, {"cov_type": "CR3", "cov_kwds": RAW}),
    "HAC": (
        "HAC",
        {"panel": PANEL},
        {"cov_type": "HAC", "cov_kwds": {"maxlags": LAGS}},
    ),
}
WEIGHTS = [None, "weights", "freq_weights"]


def works(row, model):
    """Read a cell of the table "Where each feature works"."""
    text = (DOCS / "limits.md").read_text().split("## Where each feature works")[1]
    lines = [x.split("|")[1:-1] for x in text.split("\n##")[0].splitlines()]
    header, _, *rows = (cells for cells in lines if cells)
    (column,) = (j for j, name in enumerate(header) if MODELS[model][0] in name)
    (cells,) = (x for x in rows if re.search(rf"\b{re.escape(row)}\b", x[0]))
    return {"yes": True, "all": True, "no": False}[re.findall(r"\w+", cells[column])[0]]


@pytest.fixture(scope="module")
def data():
    """A panel whose shocks are shared in g, in h and over time, and differ in size."""
    rng = np.random.default_rng(0)
    unit, t = np.indices((UNITS, PERIODS)).reshape(2, -1)
    n = len(unit)
    g = (CLUSTERS * rng.random(UNITS) ** 1.5).astype(int)[unit]
    h = rng.integers(20, size=UNITS)[unit]

    def shock():
        shared = [0.5 * rng.normal(size=CLUSTERS)[codes] for codes in (g, h, t // 2)]
        return sum(shared) + rng.normal(size=n)

    x, y0, d0, z = rng.normal(size=(4, n))
    d, on, adopts = x + z + shock(), 1 * (shock() > 0), g % 2
    w, law = rng.integers(1, 4, UNITS)[unit], adopts * (t >= ADOPTION)
    noise = shock() * w + (t >= ADOPTION) * rng.normal(size=20)[h]
    columns = {
        "y": d + x + on + law + noise,
        "d": d,
        "x": x,
        "y0": y0,
        "d0": d0,
        "z": z,
    }
    columns |= {"n": rng.poisson(np.exp(1 + 0.1 * (d + x + noise))), "on": on}
    columns |= {"unit": unit, "t": t, "g": g, "h": h, "w": w, "sku": (unit + t) % 24}
    return pd.DataFrame(columns | {"adopts": adopts, "law": law})


def fit(model, data, options=None, fitting=None, more="", backend="memory"):
    formula, options, fitting = MODELS[model][1] + more, options or {}, fitting or {}
    if backend == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=2)
    if model == "stream":
        # A stream takes these as options of the model, and has no cov_kwds.
        named = {x: fitting[x] for x in fitting if x != "cov_kwds"}
        if backend == "dask":
            data = (part.compute() for part in data.partitions)
        return orthoreg.OrthoSGD(formula, **options, **named).fit(data)
    if model == "own":
        built = OWN["first_differences"](formula, data, ("y0", "d0"), **options)
    elif model == "did":
        built = orthoreg.did(formula, data, **{"panel": PANEL} | options)
    elif model == "irm":
        built = orthoreg.irm(formula, data, **options)
    else:
        family = "poisson" if model == "family" else "gaussian"
        built = orthoreg.plr(formula, data, family=family, **options)
    return built.fit(**{"learner": "ols", "folds": 1} | fitting)


def regression(model, data, covariance, weights):
    """Give the estimates and their errors, from statsmodels' fit and its sums."""
    if model == "did":  # each unit's mean since the adoption, less its last before
        wide = data.pivot(index="unit", columns="t", values="y").to_numpy()
        change = wide[:, ADOPTION:].mean(axis=1) - wide[:, ADOPTION - 1]
        data = data[data.t == 0].assign(change=change)
    if weights == "freq_weights":
        data = data.loc[data.index.repeat(data.w)]
    w = (data.w if weights == "weights" else 1 + 0 * data.w).to_numpy()
    y, x = patsy.dmatrices(MODELS[model][2], data)
    names, y, x = x.design_info.column_names, np.ravel(y), np.asarray(x)
    own = [j for j, name in enumerate(names) if re.search(r"\b(d|on|adopts)\b", name)]
    family = sm.families.Poisson() if model == "family" else sm.families.Gaussian()

    def refit(kept):
        return sm.GLM(y[kept], x[kept], family, var_weights=w[kept]).fit(tol=1e-12)

    found, g, h = refit(slice(None)), data.g.to_numpy(), data.h.to_numpy()
    bread = np.linalg.inv(x.T * w * family.variance(found.mu) @ x)[:, own]
    influence = (x * (w * (y - found.mu))[:, None]) @ bread
    if covariance == "CR3":
        moves = np.array([refit(g != one).params - found.params for one in set(g)])
        cov = moves[:, own].T @ moves[:, own]
    elif covariance == "HAC":
        cov = S_hac_groupsum(influence, data.t.to_numpy(), LAGS)
    elif covariance.startswith("HC"):
        factor = len(x) / (len(x) - x.shape[1]) if covariance == "HC1" else 1
        cov = factor * influence.T @ influence
    else:
        cov = S_crosssection(influence, g)
        if covariance == "two ways":
            # A stream takes out the rows, and not the intersections.
            both = np.arange(len(g)) if model == "stream" else 20 * g + h
            cov += S_crosssection(influence, h)
            cov = np.maximum(cov - S_crosssection(influence, both), cov / 4)
    return found.params[own], np.sqrt(np.diag(cov))


@pytest.mark.filterwarnings("ignore:.*(rests on very few|rows are dependent)")
@pytest.mark.parametrize(
    "backend", ["memory", pytest.param("dask", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("model", "covariance", "weights"), list(product(MODELS, COVARIANCES, WEIGHTS))
)
def test_a_fit_agrees_with_statsmodels_or_is_refused(
    data, model, covariance, weights, backend
):
    row, options, fitting = COVARIANCES[covariance]
    options = options | ({weights: "w"} if weights else {})
    needs = [row, weights, "Dask" if backend == "dask" else None]
    if not all(works(one, model) for one in needs if one):
        with pytest.raises(OrthoregError, match=r"HAC|CR3|cov_type|panel|weights"):
            fit(model, data, options, fitting, backend=backend)
        return
    found = fit(model, data, options, fitting, backend=backend)
    params, std_err = regression(model, data, covariance, weights)
    if model == "stream":  # one pass of gradients comes near least squares
        assert_allclose(found.params, params, atol=0.5 * std_err.max())
        assert_allclose(found.bse, std_err, rtol=0.15)
        return
    assert_allclose(found.params, params, rtol=1e-6)
    if covariance != "CR3":
        assert_allclose(found.bse, std_err, rtol=1e-6)
        return
    # Our jackknife does not fit the controls again, which is a small part of its work.
    plain = regression(model, data, "one way", weights)[1]
    assert_allclose(found.bse, std_err, rtol=0.04)
    assert abs(found.bse - std_err).sum() < abs(plain - std_err).sum() / 2


def test_the_data_tell_the_covariances_and_the_weights_apart(data):
    cases = [x for x in product(COVARIANCES, WEIGHTS) if x[0] == "HC0" or not x[1]]
    cases.remove(("HC1", None))
    errors = np.sort([regression("plr", data, *case)[1][0] for case in cases])
    assert (errors[1:] > 1.025 * errors[:-1]).all()


TERMS = {
    "instrument": " + instrument({})",
    "absorb": " + absorb(h)",
    "offset": " + offset(0.1 * z)",
    "lag": " + nuisance(lag(x))",
}


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
@pytest.mark.parametrize("model", [model for model in MODELS if model != "own"])
@pytest.mark.parametrize(
    "row",
    [
        *TERMS,
        "Higher-order",
        "sensitivity",
        "predict",
        "scenario",
        "heterogeneity",
        "optimize",
    ],
)
def test_the_other_rows_of_the_table(data, row, model):
    def use():
        if row in TERMS:
            z = "I(z + on > 0)" if model == "irm" else "z"
            more = TERMS[row].format(z) + ":C(sku)" * (
                (row, model) == ("instrument", "levels")
            )
            options = {"panel": PANEL} if row == "lag" else {}
            return fit(model, data, options, more=more).bse
        if row == "Higher-order":
            return fit(model, data, fitting={"moment": "stein"}).bse
        more = " + nuisance(x)" * ((row, model) == ("heterogeneity", "irm"))
        member = getattr(fit(model, data, more=more), row)
        if row == "sensitivity":
            return member() if model == "did" else member().bounds
        if row == "heterogeneity":
            return member().effect()
        if row == "optimize":
            return member(data[data.d > 1], price="d", cost=0.5, levels=False).prices
        changed = data.assign(d=data.d + 1, on=1)
        return member(data) if row == "predict" else member(data, changed)

    if works(row, model):
        assert np.isfinite(use()).all(axis=None)
    else:
        with pytest.raises(OrthoregError):
            use()
