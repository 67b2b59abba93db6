"""What algebra says must hold for any data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orthoreg
from orthoreg.moments import Cumulant

pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")

N = 400
CONTROLS = "nuisance(x1, x2, x3, kind)"
seeds = st.integers(0, 2**16)
scales = st.builds(
    lambda e, sign: sign * 10.0**e, st.integers(-8, 9), st.sampled_from([1, -1])
)
shifts = st.floats(-1e5, 1e5)


@st.composite
def fits(draw):
    """Draw a formula, the model's options and fit's."""
    extra = draw(st.sampled_from(["", "", " + instrument(z)", " + absorb(h)"]))
    moments = ["auto", "skewness", "kurtosis", "stein", Cumulant(4)]
    model = {
        "cluster": st.sampled_from([None, "g"]),
        "weights": st.sampled_from([None, "w"]),
    }
    fit = {
        "learner": st.sampled_from(["lasso", "ridge", "ols"]),
        "moment": st.sampled_from(["auto"] if "instrument" in extra else moments),
    }
    options = (draw(st.fixed_dictionaries(one)) for one in (model, fit))
    return f"y ~ treat(d) + {CONTROLS}{extra}", *options


def data(seed):
    rng = np.random.default_rng(seed)
    x1, x2, x3, z, e = rng.normal(size=(5, N))
    d = x1 + z + 2 * rng.exponential(size=N)
    frame = pd.DataFrame(
        {"y": 2 * x1 - d + x2 + e, "d": d, "x1": x1, "x2": x2, "x3": x3}
    )
    return frame.assign(
        z=z,
        kind=rng.choice(list("abc"), N),
        g=rng.integers(40, size=N),
        h=np.arange(N) % 4,
        w=rng.uniform(1, 2, N),
    )


def run(spec, frame, **more):
    formula, model, fit = spec
    return orthoreg.plr(formula, frame, **model).fit(**fit, **more)


def assert_scaled(res, base, factor=1.0):
    assert res.moment == base.moment
    np.testing.assert_allclose(res.params, factor * base.params, rtol=1e-6)
    np.testing.assert_allclose(res.bse, abs(factor) * base.bse, rtol=1e-6)


@given(
    fits(), seeds, st.lists(st.tuples(scales, shifts), min_size=4, max_size=4), scales
)
def test_units_change_the_effect_as_algebra_says(spec, seed, units, weight):
    frame = data(seed)
    changed = frame.assign(w=abs(weight) * frame["w"])
    for name, (scale, shift) in zip(["y", "d", "x1", "z"], units, strict=True):
        changed[name] = scale * (frame[name] + shift)
    assert_scaled(run(spec, changed), run(spec, frame), units[0][0] / units[1][0])


@given(fits(), seeds, st.permutations(["x1", "x2", "x3", "kind"]))
def test_order_of_columns_and_terms_changes_nothing(spec, seed, order):
    frame = data(seed)
    formula = spec[0].replace(CONTROLS, f"nuisance({', '.join(order)})")
    assert_scaled(run((formula, *spec[1:]), frame.iloc[:, ::-1]), run(spec, frame))


@given(fits(), seeds)
def test_order_of_rows_with_their_folds_changes_nothing(spec, seed):
    frame = data(seed)
    labels = frame["g"] % 5
    base = run(spec, frame, folds=labels)
    shuffled = run(spec, frame.sample(frac=1, random_state=seed), folds=labels)
    assert_scaled(shuffled, base)
    np.testing.assert_allclose(shuffled.resid.sort_index(), base.resid, atol=1e-5)


@given(
    fits(), seeds, st.sampled_from([np.nan, np.inf, "text", pd.NaT]), st.integers(0, N)
)
def test_unused_columns_and_empty_rows_change_nothing(spec, seed, junk, at):
    frame = data(seed)
    padded = frame.reindex([*range(at), -1, *range(at, N)]).assign(unused=junk)
    assert_scaled(run(spec, padded), run(spec, frame))


@given(fits(), seeds, st.booleans())
def test_saved_fit_equals_the_live_one(spec, seed, remove):
    frame = data(seed)
    live = run(spec, frame, n_rep=2)
    text, predicted = str(live.summary()), live.predict(frame)
    if remove:
        live.remove_data()
    loaded = pickle.loads(pickle.dumps(live))
    assert str(loaded.summary()) == text
    pd.testing.assert_series_equal(loaded.predict(frame), predicted, check_exact=True)
