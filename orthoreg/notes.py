"""Sentences that the stages of a fit hand to the summary."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orthoreg.errors import OrthoregWarning
from orthoreg.saved import record


@record("note")
@dataclass(frozen=True)
class Note:
    """An explanation or, with ``warning``, evidence against the estimate."""

    text: str
    warning: bool = False
    kind: str = ""  # a key for code that acts on the finding; the text is for people

    @property
    def shown(self) -> str:
        """The text as a summary has it."""
        return f"Warning: {self.text}" if self.warning else self.text


def warn(notes: Iterable[Note]) -> None:
    """Raise the warnings among `notes`, at the line that called our caller."""
    for note in notes:
        if note.warning:
            warnings.warn(note.text, OrthoregWarning, stacklevel=3)


def listing(names: Sequence[object], limit: int = 8) -> str:
    """Join names for a message, and count those beyond `limit`."""
    shown = ", ".join(str(name) for name in names[:limit])
    rest = len(names) - limit
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def amount(value: float, digits: int = 4) -> str:
    """Write a number for a note, with no exponent at everyday sizes."""
    text = f"{value:.{digits}g}"
    return f"{float(text):,.0f}" if 10**digits <= abs(float(text)) < 1e15 else text


def uncorrected(ending: str) -> Note:
    """Say that the first stage's bias is left in. `ending` finishes the sentence."""
    text = (
        "The estimate is not corrected for what the first stage misses, and its "
        f"interval does not allow for that{ending}"
    )
    return Note(text, kind="uncorrected")
