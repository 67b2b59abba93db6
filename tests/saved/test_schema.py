"""The saved format is the table in `schema`, and not the classes."""

import dataclasses
import inspect

import pytest

from orthoreg import OrthoregError, saved
from orthoreg.saved import schema


def attributes(cls):
    """Name what a class is built from, and tell whether it takes more by keyword."""
    if dataclasses.is_dataclass(cls) and not hasattr(cls, "_from_state"):
        fields = [x for x in dataclasses.fields(cls) if x.init and x.compare]
        return {field.name for field in fields}, False
    found = inspect.signature(getattr(cls, "_from_state", cls)).parameters.values()
    named = {x.name for x in found if x.kind != x.VAR_KEYWORD}
    return named, len(named) < len(found)


def test_the_table_lists_every_record_of_the_package():
    ours = {k: x for k, x in saved.RECORDS.items() if x.__module__[:9] == "orthoreg."}
    assert set(schema.KEYS) <= {*ours, *(kind.split("/")[0] for kind in ours)}
    for kind, cls in ours.items():
        (named, more), listed = attributes(cls), set(schema.attributes(kind).values())
        assert listed and (named <= listed if more else named == listed), kind


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(saved, "RECORDS", dict(saved.RECORDS))

    @saved.record("pair")
    @dataclasses.dataclass
    class Pair:
        low: int
        high: int = 9

    return Pair


def test_an_unlisted_record_is_saved_under_its_fields(pair):
    assert saved.encode(pair(1, 2)) == {"$": "pair", "low": 1, "high": 2}
    assert saved.decode({"$": "pair", "low": 1}) == pair(1, 9)


def test_a_renamed_field_keeps_its_key(pair, monkeypatch):
    monkeypatch.setitem(schema.KEYS, "pair", "first=low high")
    assert saved.encode(pair(1, 2)) == {"$": "pair", "first": 1, "high": 2}
    assert saved.decode(saved.encode(pair(1, 2))) == pair(1, 2)


def test_an_unknown_record_says_what_to_do():
    with pytest.raises(OrthoregError, match="Import the module that defines it"):
        saved.restore(saved.FORMAT_VERSION, {"$": "pair", "low": 1})


@pytest.mark.parametrize("name", ["fit", "range"])
def test_a_name_that_is_taken_is_refused(name):
    with pytest.raises(OrthoregError, match="is taken"):
        saved.record(name)(type("Mine", (), {}))
