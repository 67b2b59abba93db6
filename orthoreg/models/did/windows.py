"""A window of event times, and the cohorts that are seen throughout it."""

from dataclasses import replace
from typing import Any

import numpy as np

from orthoreg._typing import Bools
from orthoreg.crossfit.folds import is_count
from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.models.did.comparisons import Cells
from orthoreg.notes import listing

Window = tuple[int, int]


def read_window(by: str, window: Any, balanced: Any) -> Window | None:
    """Check the options of ``aggregate``."""
    if not isinstance(balanced, bool | np.bool_):
        raise OrthoregError(f"balanced must be True or False, not {balanced!r}.")
    if window is None and not balanced:
        return None
    if by != "event":
        raise OrthoregError('window= and balanced= are for aggregate("event").')
    pair = isinstance(window, tuple | list | np.ndarray) and len(window) == 2
    if not (pair and all(map(is_count, window)) and window[0] <= window[1]):
        raise OrthoregError(
            "window must be the first and the last event time, as in window=(-5, 5), "
            f"not {window!r}.{' balanced=True needs one.' * (window is None)}"
        )
    return int(window[0]), int(window[1])


def event_times(events: Effects) -> list[int]:
    """Read the times back from names such as ``event[-2]``."""
    return [int(name[len("event[") : -1]) for name in events.names]


def within(events: Effects, window: Window) -> Effects:
    """Keep the effects in a window, with both its ends."""
    times = np.array(event_times(events))
    if not len(at := np.flatnonzero((window[0] <= times) & (times <= window[1]))):
        raise OrthoregError(
            f"The window from {window[0]} to {window[1]} holds no period with an "
            f"effect. Event times go from {times.min()} to {times.max()}, and the base "
            "period has none."
        )
    return replace(
        events,
        names=tuple(events.names[j] for j in at),
        params=events.params[at],
        cov=events.cov[np.ix_(at, at)],
        df=events.df[at],
    )


def throughout(cells: Cells, window: Window) -> Bools:
    """Mark the cells of the cohorts that span a window, at the times that all have."""
    clock, (low, high) = cells.cohorts.clock, window
    times, bases = (clock[x] - clock[cells.cohort] for x in (cells.period, cells.base))
    own = {g: cells.cohort == g for g in cells.estimated}
    seen = {g: {*times[at].tolist(), *bases[at].tolist()} for g, at in own.items()}
    kept = [g for g, x in seen.items() if min(x) <= low and high <= max(x)]
    shared = set(times[(low <= times) & (times <= high)].tolist())
    shared = shared.intersection(*(times[own[g]].tolist() for g in kept))
    if not (kept and shared):
        spans = [
            f"{cells.cohorts.labels[g]} ({min(x)} to {max(x)})" for g, x in seen.items()
        ]
        fault = (
            "The cohorts share no period in" if kept else "No cohort is seen throughout"
        )
        raise OrthoregError(
            f"{fault} the window from {low} to {high}. Their event times are "
            f"{listing(spans, 6)}. Change the window, or leave out balanced=."
        )
    return np.isin(cells.cohort, kept) & np.isin(times, list(shared))
