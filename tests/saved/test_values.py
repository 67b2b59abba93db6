"""Whatever can be saved opens again, as it was."""

import collections
import datetime
import decimal
import pickle
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from dateutil import tz

from orthoreg import saved

HOUR = datetime.timedelta(hours=1)
Pair = collections.namedtuple("Pair", "low high")


def reopened(value):
    restore, arguments = pickle.loads(pickle.dumps(saved.reduce(value)))
    return restore(*arguments)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3, 9, 2, name="row"),
        pd.Index(["a", "b", None]),
        pd.Index([("a", 1), ("b", 2)], tupleize_cols=False),
        pd.Index([decimal.Decimal("1.10"), datetime.date(2020, 1, 2)]),
        pd.Index([datetime.time(9, 30), frozenset("ab"), 1j, b"a"]),
        pd.MultiIndex.from_product([["a", "b"], pd.date_range("2020", periods=2)]),
        pd.CategoricalIndex(["b", "a", None], ["b", "c", "a"], ordered=True),
        pd.CategoricalIndex(pd.cut([1, 5], 2)),
        pd.period_range("2020", periods=3, freq="M"),
        pd.period_range("2020", periods=3, freq="W-WED"),
        pd.interval_range(0, 3),
        pd.interval_range(pd.Timedelta(0), periods=2),
        pd.to_timedelta([1, 2], "D"),
        pd.DatetimeIndex(np.array(["0001-01-01", "9999-12-31", "NaT"], "M8[s]")),
    ],
    ids=lambda index: str(index.dtype),
)
def test_labels_survive(index):
    pd.testing.assert_index_equal(reopened(index), index)
    assert reopened(list(index.dropna())) == list(index.dropna())


@pytest.mark.parametrize(
    "zone",
    [
        zoneinfo.ZoneInfo("Europe/Paris"),
        tz.gettz("Europe/Paris"),
        tz.gettz("America/Argentina/Buenos_Aires"),
        tz.tzutc(),
        tz.tzlocal(),
        tz.tzoffset(None, 19_800),
        tz.tzoffset("BRT", -10_800),
        datetime.UTC,
        datetime.timezone(-3.5 * HOUR),
        datetime.timezone(5.5 * HOUR, "IST"),
        datetime.timezone(HOUR, "CET"),  # also the name of a zone with summer time
        lambda pytz: pytz.timezone("Europe/Paris"),
        lambda pytz: pytz.FixedOffset(90),
        lambda pytz: pytz.utc,
    ],
    ids=lambda zone: "pytz" if callable(zone) else str(zone),
)
def test_dates_keep_their_time_zone(zone):
    if callable(zone):
        zone = zone(pytest.importorskip("pytz"))
    # Summer time ends in Paris, so one hour of the clock comes twice.
    index = pd.date_range("2020-10-25", periods=3, freq="h", tz="UTC").tz_convert(zone)
    index = index.rename("hour")
    if isinstance(zone, zoneinfo.ZoneInfo) and pd.__version__ < "3":
        index = index.tz_convert(str(zone))  # pandas 2 gives a zone's name to pytz
    for labels in (
        index,
        pd.MultiIndex.from_product([["a", "b"], index]),
        pd.CategoricalIndex(index),
        pd.IntervalIndex.from_breaks(index),
    ):
        assert reopened(labels).equals(labels)
    texts = [stamp.isoformat() for stamp in index]
    for dates in (index, list(index), list(index.to_pydatetime())):
        assert [stamp.isoformat() for stamp in reopened(dates)] == texts
    frame = pd.DataFrame({"when": index, "label": pd.Categorical(index)}, [7, 7, 1])
    assert reopened(frame).equals(frame)


@pytest.mark.parametrize("zone", ["IST", "Mars/Olympus", "tzfile('/gone')", "<Own>"])
def test_a_zone_that_is_not_known_here_keeps_the_instants(zone):
    index = pd.date_range("2020", periods=2, tz="Asia/Kolkata")
    assert list(saved.restore(1, saved.encode(index) | {"zone": zone})) == list(index)
    stamp = saved.restore(1, saved.encode(index[0]) | {"zone": zone})
    assert stamp.isoformat() == index[0].isoformat()


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(1880, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Asia/Tokyo"),
        np.timedelta64(5, "ns"),
        np.datetime64("2020-01"),
    ],
    ids=str,
)
def test_times_survive(value):
    assert reopened(value) == value
    if pd.__version__ >= "3":  # before it, pytz rounds an offset to the minute
        assert str(reopened(value)) == str(value)


def test_containers_keep_what_a_formula_may_read_from_them():
    assert reopened(Pair(1, 2)).high == 2
    assert reopened(collections.defaultdict(float, a=1.0))["b"] == 0.0
    assert reopened(np.array([(1, 2.5)], "i8,f8"))["f1"] == [2.5]
    assert reopened(np.ma.array([1.0, 3.0], mask=[0, 1])).mean() == 1.0


def test_long_integers_beside_a_missing_one_stay_exact():
    index = pd.Index([2**60 + 1, None], dtype="Int64")
    assert int(reopened(index)[0]) == 2**60 + 1
