import numpy as np
import pytest

import orthoreg
from orthoreg import DataError, OrthoregError
from orthoreg.moments import Cumulant, Custom, Power, Stein


def partialling(params, v, u):
    return (v - u @ params)[:, None] * u


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (Power, (1,), 'from 2 to 8.*moment="first"'),
        (Power, (2.0,), "whole number"),
        (Cumulant, (9,), "from 2 to 8"),
        (Stein, (5,), "from 2 to 4"),
        (Stein, ("brand",), "whole number"),
        (Stein, (2, ["brand", "store"]), "one column"),
        (Power, (2, {2: 1.0}, "brand"), "not both"),
        (Power, (3, [1.0, 2.0]), "maps each power"),
        (Power, (3, {"2": 1.0}), "maps each power"),
        (Power, (3, {4: 1.0}), "has neither"),
        (Power, (3, {2: -1.0}), "even moment is positive"),
        (Power, (3, {3: np.nan}), "finite number"),
        (Power, (3, {3: None}), "finite number"),
        (Power, (3, {2: np.ones((9, 2))}), r"shape \(9, 2\)"),
        (Power, (3, {1: -0.5, 2: 1.25, 3: -4.0}), "about the mean"),
        (Custom, ("first",), "needs a function"),
        (Custom, (partialling, "stein"), "name of its own"),
        (Custom, (partialling, "own", "zero"), "start needs"),
    ],
)
def test_bad_moment_is_refused_when_built(kind, arguments, message):
    with pytest.raises(OrthoregError, match=message):
        kind(*arguments)


@pytest.mark.parametrize(
    ("moment", "message"),
    [
        ("second", "is not known"),
        (2, "is not known"),
        (None, "is not known"),
        (Stein, "needs an instance"),
        ([], "one or more"),
        (["auto", "stein"], '"auto" alone'),
        (["skewness", Power(2)], "different names"),
        (Stein(by="brnad"), "brnad"),
        (Stein(by="store"), "100 groups.*fewer than 30 rows"),
        (Power(2, {2: "brand"}), "not a finite number"),
        (Power(2, {2: ["high"] * 1500}), "must hold numbers"),
        (Power(2, {2: np.ones(10)}), "10 entries"),
        (Power(2, {2: "x1"}), "negative in"),
        (Power(2, {2: {"price": 1.0}}), "names price, but the treatments are d"),
        (Custom(partialling, start=[0, 0]), "one finite number per treatment"),
    ],
)
def test_bad_moment_is_refused_by_fit(shop, fit, moment, message):
    with pytest.raises(OrthoregError, match=message):
        fit(shop, moment)


@pytest.mark.parametrize("moment", [Stein(by="w"), Power(2, {2: "w"})])
def test_missing_per_row_value_in_a_kept_row_is_refused(shop, fit, moment):
    with pytest.raises(DataError, match="missing in 1 row"):
        fit(shop.assign(w=shop.w.mask(shop.index == 3)), moment)


@pytest.mark.parametrize(
    ("terms", "moment", "message"),
    [
        ("treat(d) + instrument(d2)", "stein", "with instruments"),
        ("treat(d) + instrument(d2)", ["first", "skewness"], "with instruments"),
        ("treat(d) + instrument(d2)", partialling, "not given the instruments"),
        ("treat(d):C(brand)", "kurtosis", "effects that vary"),
        ("treat(d) + absorb(store)", Power(2, {2: 0.6}), "Absorbing"),
    ],
)
def test_moment_that_the_model_rules_out_is_refused(shop, terms, moment, message):
    model = orthoreg.plr(f"y ~ {terms} + nuisance(x1, x2)", shop)
    with pytest.raises(OrthoregError, match=message):
        model.fit(moment=moment)
