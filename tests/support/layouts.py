"""Files as people have them, with a known effect, and their groups stored four ways."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

import orthoreg

EFFECT = -2.0
STORAGES = ("text", "integers", "floats", "dates")


def grid(**sizes):
    index = pd.MultiIndex.from_product(map(range, sizes.values()), names=list(sizes))
    return index.to_frame(index=False)


def persistent(rng, *shape):
    """Draw AR(1) noise of variance 1 along the last axis, and flatten it."""
    return lfilter([0.75**0.5], [1, -0.5], rng.normal(size=shape)).ravel()


def _priced(frame, rng, both, price, shock):
    """Add a control, a price and sales. `both` is the confounder."""
    x = rng.normal(size=len(frame))
    d = 0.5 * x + 0.8 * both + price
    return frame.assign(x=x, d=d, y=EFFECT * d + x + 2 * both + shock)


def _treated(frame, rng, level, d):
    x, e = rng.normal(size=(2, len(frame)))
    return frame.assign(x=x, d=1 * d, y=EFFECT * d + x + level + e)


def daily(rng):
    frame = grid(day=730)
    season = np.sin(2 * np.pi * frame.day / 365.25) + frame.day / 730
    both = rng.normal(size=7)[frame.day % 7] + season
    return _priced(frame, rng, both, persistent(rng, 730), persistent(rng, 730))


def hourly(rng):
    frame = grid(hour=24 * 42)
    both = (
        np.sin(2 * np.pi * frame.hour / 24) + 0.5 * rng.normal(size=24)[frame.hour % 24]
    )
    both += frame.hour // 24 % 7 >= 5
    return _priced(frame, rng, both, *rng.normal(size=(2, len(frame))))


def store_by_week(rng):
    frame = grid(store=30, week=40)
    both = rng.normal(size=30)[frame.store] + 0.5 * rng.normal(size=40)[frame.week]
    return _priced(frame, rng, both, persistent(rng, 30, 40), persistent(rng, 30, 40))


def store_by_product_by_week(rng):
    """The chain sets a product's price each week, and its stores share the shocks."""
    frame = grid(store=6, product=5, week=40)
    both = rng.normal(size=6)[frame.store] + rng.normal(size=5)[frame["product"]]
    both += 0.5 * rng.normal(size=40)[frame.week]
    price, shock = rng.normal(size=(2, 5, 40))[:, frame["product"], frame.week]
    own = rng.normal(size=(2, len(frame)))
    return _priced(frame, rng, both, price + 0.3 * own[0], 0.7 * shock + own[1])


def pupils_in_schools(rng):
    school = rng.choice(50, 1000, p=rng.dirichlet(np.full(50, 8)))
    level = rng.normal(size=50)[school]
    d = rng.random(1000) < expit(0.7 * level)
    return _treated(pd.DataFrame({"school": school}), rng, level, d)


def schools_assigned_whole(rng):
    frame = grid(school=60, pupil=15)[["school"]]
    d = (rng.permutation(60) < 30)[frame.school]
    return _treated(frame, rng, 0.5 * rng.normal(size=60)[frame.school], d)


def blocked_trial(rng):
    frame, treated = grid(block=80, place=8), rng.choice([2, 4, 6], 80)
    level = (treated / 2 + rng.normal(size=80))[frame.block]
    return _treated(frame[["block"]], rng, level, frame.place < treated[frame.block])


def weighted_survey(rng):
    frame = grid(district=60, person=15)[["district"]]
    frame["w"] = rng.lognormal(0, 0.4, 60)[frame.district] * rng.uniform(1, 3, 900)
    both = 0.6 * rng.normal(size=60)[frame.district]
    return _priced(frame, rng, both, *rng.normal(size=(2, 900)))


LAYOUTS = {
    draw.__name__.replace("_", " "): draw
    for draw in (
        daily,
        hourly,
        store_by_week,
        store_by_product_by_week,
        pupils_in_schools,
        schools_assigned_whole,
        blocked_trial,
        weighted_survey,
    )
}
_STEPS = {"hour": "h", "week": "W"}


def stored(frame, storage):
    """Store each group's numbers in another way. A time as text is a date spelt out."""
    frame = frame.copy()
    for name in frame.columns.difference(["x", "d", "y", "w"]):
        number = frame[name].to_numpy()
        dates = pd.Timestamp("2021-01-04") + pd.to_timedelta(
            number, _STEPS.get(name, "D")
        )
        labels = [f"{name} {i}" for i in number]
        frame[name] = {
            "text": dates.astype(str) if name in ("day", *_STEPS) else labels,
            "integers": 1000 + number,
            "floats": 2021 + number / 52,
            "dates": dates,
        }[storage]
    return frame


def model(frame):
    """Write the one line that a user would."""
    kind = orthoreg.irm if frame.d.nunique() == 2 else orthoreg.plr
    weights = "w" if "w" in frame else None
    return kind("y ~ treat(d) + nuisance(...)", frame, weights=weights)


def careers(moving, spread=1.0, workers=2000, firms=200):
    """Workers of whom a share change firms. A firm raises both d and y."""
    rng, frame = np.random.default_rng(0), grid(worker=workers, year=4)
    first, second = rng.integers(firms, size=(2, workers))[:, frame.worker]
    moved = (rng.random(workers) < moving)[frame.worker] & (frame.year >= 2)
    firm, x = np.where(moved, second, first), rng.normal(size=len(frame))
    h = spread * rng.normal(size=firms)[firm] + rng.normal(size=workers)[frame.worker]
    d = h + x + rng.normal(size=len(frame))
    y = EFFECT * d + h + x + rng.normal(size=len(frame))
    return frame[["worker"]].assign(firm=firm, x=x, d=d, y=y)
