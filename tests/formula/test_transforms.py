"""Stateful transforms learn what patsy's do, from counts and from partitions too."""

import pickle

import numpy as np
import patsy
import pytest
from numpy.testing import assert_allclose

from orthoreg import FormulaError
from orthoreg.formula.build import resolve

BUILT_IN = (
    "center(income) + scale(age, ddof=1) + bs(center(cost), df=6) + bs(age, 4)"
    " + cr(income, df=4, constraints='center') + cc(age, df=3)"
    " + te(cr(age, df=3), bs(cost, df=3), constraints='center')"
    " + center(bs(income, df=3))"
)


class Share:
    def memorize_chunk(self, x, power):
        self.total = float(np.sum(x**power))

    def memorize_finish(self):
        pass

    def transform(self, x, power):
        return x**power / self.total


share = patsy.stateful_transform(Share)


def formula(terms):
    return f"sales ~ treat(price) + nuisance({terms})"


def test_counts_give_the_transforms_of_the_repeated_rows(build, shop):
    shop["n"] = 1 + shop.age % 7 * shop.store
    design, _ = build(formula(BUILT_IN), shop, freq_weights="n", repeat_rows=False)
    long = shop.loc[shop.index.repeat(shop.n)]
    expected = patsy.dmatrix(BUILT_IN, long)[~long.index.duplicated(), 1:]
    assert_allclose(design.dense, expected, atol=1e-10)


@pytest.mark.parametrize("counts", [None, "n"])
def test_partitions_give_the_transforms_of_the_whole(shop, monkeypatch, counts):
    dd = pytest.importorskip("dask.dataframe")
    from orthoreg.crossfit.distributed.scan import scan

    monkeypatch.setattr("orthoreg.formula.build.MAX_REPEATED", 20_000)
    shop = shop.assign(n=1 + shop.age % 7, income=shop.income.mask(shop.index < 90))
    terms = BUILT_IN if counts else f"{BUILT_IN} + share(cost, power=2)"
    env = patsy.EvalEnvironment.capture()
    bound = resolve(formula(terms), shop, env, missing="drop", freq_weights=counts)
    encoder = scan(bound, dd.from_pandas(shop, npartitions=3).to_delayed()).encoder
    assert (encoder.rows_per_copy > 1) == bool(counts)
    kept = shop.dropna()
    info = patsy.dmatrix(terms, kept.loc[kept.index.repeat(kept.n if counts else 1)])
    (expected,) = patsy.build_design_matrices([info.design_info], kept)
    assert_allclose(encoder.encode_new(kept).dense, expected[:, 1:], atol=1e-10)


def test_a_transform_called_through_its_module_remembers(build, shop):
    _, encoder = build(formula("patsy.center(income)"), shop)
    found = pickle.loads(pickle.dumps(encoder)).encode(shop[:1]).dense
    assert_allclose(found, shop.income[0] - shop.income.mean())


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("bs(age)", "df or knots"),
        ("bs(age, df=2)", "df must be from 3"),
        ("bs(age, df=5, knots=[40])", "implies 2 knots"),
        ("bs(age, knots=[400])", "above upper bound"),
        ("cr(age, df=3, lower_bound=90, upper_bound=99)", "no value lies between"),
        ("center(age, 3)", "Cannot evaluate center"),
    ],
)
def test_a_transforms_bad_options_are_refused(build, shop, term, message):
    with pytest.raises(FormulaError, match=message):
        build(formula(term), shop)
