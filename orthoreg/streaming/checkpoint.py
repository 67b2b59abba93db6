"""A stream as the flat dict that a checkpoint holds, and back.

The dict's keys are fixed in `saved.schema`, so the classes are free to change.
"""

from collections import Counter
from typing import Any

from orthoreg.formula.rows import Dropped
from orthoreg.saved.schema import STREAM
from orthoreg.streaming.batch import Batch
from orthoreg.streaming.clusters import ClusterSums
from orthoreg.streaming.learner import Learners
from orthoreg.streaming.monitor import Drift, Extremes
from orthoreg.streaming.ridge import RidgeSums
from orthoreg.streaming.sieve import Sieve
from orthoreg.streaming.state import State, Totals
from orthoreg.streaming.stream import Running, Stream
from orthoreg.streaming.warmup import WarmUp


def flatten(stream: Stream) -> dict[str, Any]:
    """Give all that a stream remembers, under the saved keys."""
    flat = _keyed("stream", stream) | _keyed("dropped", stream.dropped)
    flat["lacking"], phase = dict(flat["lacking"]), stream.phase
    if isinstance(phase, WarmUp):
        return flat | _keyed("warm_up", phase)
    state, nuisance = phase.state, phase.state.nuisance
    flat |= _keyed("running", phase) | _keyed("estimate", state)
    for subject in "totals", "columns", "scores", "extremes":
        flat |= _keyed(subject, getattr(state, subject))
    if isinstance(nuisance, Sieve):
        flat |= _keyed("sieve", nuisance) | _keyed("ridge", nuisance.sums)
    else:
        flat |= _keyed("learners", nuisance)
    return flat | {
        "pending": _keyed("rows", phase.pending) if phase.pending else None,
        "window": tuple(_keyed("rows", rows) for rows in state.window),
        "by_cluster": tuple(way.parts for way in state.totals.by_cluster),
    }


def rebuild(flat: dict[str, Any]) -> Stream:
    """Invert `flatten`."""
    phase = WarmUp(**_fields("warm_up", flat)) if "held" in flat else _running(flat)
    dropped = _fields("dropped", flat | {"lacking": Counter(flat["lacking"])})
    return Stream(phase, Dropped(**dropped), **_fields("stream", flat))


def _running(flat: dict[str, Any]) -> Running:
    flat = flat | {
        "pending": flat["pending"] and Batch(**_fields("rows", flat["pending"])),
        "window": tuple(Batch(**_fields("rows", rows)) for rows in flat["window"]),
        "by_cluster": tuple(map(ClusterSums, flat["by_cluster"])),
    }
    nuisance: Sieve | Learners
    if "models" in flat:
        nuisance = Learners(**_fields("learners", flat))
    else:
        sums = RidgeSums(**_fields("ridge", flat))
        nuisance = Sieve(sums=sums, **_fields("sieve", flat))
    state = State(
        nuisance=nuisance,
        totals=Totals(**_fields("totals", flat)),
        columns=Drift(**_fields("columns", flat)),
        scores=Drift(**_fields("scores", flat)),
        extremes=Extremes(**_fields("extremes", flat)),
        **_fields("estimate", flat),
    )
    return Running(state=state, **_fields("running", flat))


def _pairs(subject: str) -> list[tuple[str, str]]:
    words = (word.split("=") for word in STREAM[subject].split())
    return [(word[0], word[-1]) for word in words]


def _keyed(subject: str, value: Any) -> dict[str, Any]:
    return {key: getattr(value, field) for key, field in _pairs(subject)}


def _fields(subject: str, flat: dict[str, Any]) -> dict[str, Any]:
    return {field: flat[key] for key, field in _pairs(subject)}
