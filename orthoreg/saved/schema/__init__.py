"""The keys of every record in the current saved format.

Each word is a key in the file. ``key=attribute`` names the field of the class (or the
entry of its ``_to_state``) that holds it, where the two differ. So to rename a field,
change only what follows the "=". To add a key, give its field a default, which older
files then take. To drop a key or change its meaning, raise ``FORMAT_VERSION`` and
write a step in `migrations`.

A record or a field that is not listed, such as one defined outside the package, is
saved under its own names.
"""

from typing import Any

from orthoreg.saved.schema import (
    encoder,
    groups,
    levels,
    predictors,
    results,
    streams,
)

KEYS = (
    encoder.KEYS
    | groups.KEYS
    | levels.KEYS
    | predictors.KEYS
    | results.KEYS
    | streams.KEYS
)


def attributes(kind: str) -> dict[str, str]:
    """Map a record's keys to the attributes that hold them."""
    words = (
        word.split("=")
        for word in KEYS.get(kind, KEYS.get(kind.split("/")[0], "")).split()
    )
    return {word[0]: word[-1] for word in words}


def to_keys(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """Name an object's state as the file does."""
    keys = {attribute: key for key, attribute in attributes(kind).items()}
    return {keys.get(name, name): part for name, part in state.items()}


def to_attributes(kind: str, parts: dict[str, Any]) -> dict[str, Any]:
    """Name a file's parts as the class does."""
    names = attributes(kind)
    return {names.get(key, key): part for key, part in parts.items()}
