"""From chunks of any size to the engine's mini-batches.

The batches depend on the order of the complete rows, and never on where chunks end.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError, IdentificationError
from orthoreg.formula import Encoder, diagnose
from orthoreg.formula.evaluate import beyond_bounds
from orthoreg.formula.influence import influence_notes, tails_of
from orthoreg.formula.rows import (
    BoundFormula,
    Dropped,
    KeptRows,
    check_dropped,
    source_notes,
)
from orthoreg.notes import Note, listing
from orthoreg.streaming import engine, identification, warmup
from orthoreg.streaming.batch import Batch, batch_of, stack
from orthoreg.streaming.engine import BATCH_SIZE, Method
from orthoreg.streaming.losses import Diverged, NamedLoss, events
from orthoreg.streaming.state import State
from orthoreg.streaming.warmup import WarmUp

WARM_UP = 4096
LONGEST_WARM_UP = 131_072
MAX_CONTROLS = 1500
_LEAST_ROWS = 500  # for any estimate
_ROWS_PER_CONTROL = 5
_ENOUGH = 100  # events, and rows where each treatment is not at its usual value
_MOST_NOTES = 50
_MAX_NUMBERS = 2**24  # bounds the arrays that are made at once


@dataclass(frozen=True)
class Running:
    """A stream after its warm-up."""

    encoder: Encoder
    controls: tuple[str, ...]  # in the engine's order: late levels come last
    notes: tuple[Note, ...]
    state: State
    pending: Batch | None = None  # fewer than a batch
    clipped: dict[str, int] = field(default_factory=dict)  # rows beyond each bs()


@dataclass(frozen=True)
class Stream:
    """All that a stream remembers."""

    phase: WarmUp | Running
    dropped: Dropped = field(default_factory=lambda: Dropped(0, Counter()))
    # Of a frame that was shuffled, monitor.neighbour_sums in its own order.
    neighbours: Floats | float = 0.0

    @property
    def nobs(self) -> int:
        """The number of complete rows seen."""
        if isinstance(self.phase, WarmUp):
            return len(self.phase.frame)
        return self.phase.state.nobs + len(self.phase.pending or ())

    @property
    def plan(self) -> BoundFormula:
        """The formula, tied to the stream's columns."""
        return self.phase.plan if isinstance(self.phase, WarmUp) else self.phase.encoder


def feed(method: Method, stream: Stream, chunk: pd.DataFrame) -> Stream:
    """Give the stream as it is after a chunk."""
    while len(chunk):
        phase = stream.phase
        if isinstance(phase, WarmUp):
            phase, selected = _warm(method, phase, chunk)
        else:
            size = _MAX_NUMBERS // (len(phase.controls) + 200)
            phase, selected = _run(method, phase, chunk.iloc[:size])
        plan, gone = stream.plan, stream.dropped + selected.dropped
        stream = replace(stream, phase=phase, dropped=gone)
        # The chunk is refused, since at the end it would be too late to choose.
        if stream.nobs + gone.controls_only >= WARM_UP:
            try:
                check_dropped(plan, stream.nobs, gone)
            except DataError as error:
                raise DataError(
                    f"{error} missing= is set when a stream starts. To go on with this "
                    "one, drop or fill the chunk's incomplete rows."
                ) from None
        chunk = chunk.iloc[len(selected.table.index) :]
    return stream


def conclude(method: Method, stream: Stream | None) -> Running:
    """Give the state that the stream would have if it ended here."""
    if stream and stream.dropped.controls_only and isinstance(stream.phase, WarmUp):
        check_dropped(stream.phase.plan, stream.nobs, stream.dropped)
    if stream is None or stream.nobs < _LEAST_ROWS:
        raise _too_few(method, stream, _LEAST_ROWS)
    phase = stream.phase
    if isinstance(phase, WarmUp):
        design, encoder = warmup.encode(phase)
        if design.nobs < (needed := _rows_needed(method, design)):
            raise _too_few(method, stream, needed)
        return _start(method, design, encoder)
    if not phase.pending:
        return phase
    return replace(phase, state=engine.advance(method, phase.state, phase.pending))


def neighbours_in(method: Method, running: Running, frame: pd.DataFrame) -> Any:
    """Sum neighbours' scores in up to 8 stretches of a frame that has been fitted."""
    sums: Any = 0.0
    for start in range(0, len(frame), max(BATCH_SIZE, len(frame) // 8)):
        stretch = frame.iloc[start : start + BATCH_SIZE]
        design = running.encoder.encode(stretch, clip=True)
        steps = np.sign(np.diff(design.outcome))
        # Independent rows that are sorted by the outcome have alike neighbours too.
        if abs(steps.sum()) < 0.5 * np.count_nonzero(steps):
            rows = batch_of(design, running.controls)
            sums = sums + engine.neighbour_sums(method, running.state, rows)
    return sums


def _warm(
    method: Method, warm: WarmUp, chunk: pd.DataFrame
) -> tuple[WarmUp | Running, KeptRows]:
    """Hold the chunk's rows up to the target, and try to start there."""
    wanted = warm.target - len(warm.frame)
    chunk = chunk.iloc[: max(wanted, WARM_UP)]
    selected, design = warmup.screen(warm, chunk)
    if len(selected.table) >= wanted:
        end = selected.table.positions[wanted - 1] + 1
        if end < len(chunk):
            selected, design = warmup.screen(warm, chunk.iloc[:end])
    if design is not None and not warm.plan.expressions[design.names.outcome].calls:
        identification.check_values(method.loss, design)
    if len(selected.table):
        complete = chunk.iloc[selected.table.positions]
        warm = replace(warm, frame=warmup.joined(warm.frame, complete))
    if len(warm.frame) < warm.target:
        return warm, selected

    last = warm.target >= LONGEST_WARM_UP
    try:
        design, encoder = warmup.encode(warm)
        last = last or design.nobs * _width(method, design) >= _MAX_NUMBERS
        if last or _is_enough(method, design):
            return _start(method, design, encoder), selected
    except (IdentificationError, Diverged) as error:
        # Later rows may bring the variation or the events that these lack.
        if last:
            raise type(error)(
                f"{error} A stream waits no longer than this. If the rows are sorted, "
                "shuffle them, as fit(frame) does."
            ) from None
    return replace(warm, target=2 * warm.target), selected


def _is_enough(method: Method, design: Design) -> bool:
    unusual = (design.treatment != np.median(design.treatment, axis=0)).sum(axis=0)
    rarest = min(events(method.loss, design.outcome), *unusual)
    return rarest >= _ENOUGH and design.nobs >= _rows_needed(method, design)


def _rows_needed(method: Method, design: Design) -> int:
    return _ROWS_PER_CONTROL * (design.targets.shape[1] + _width(method, design))


def _start(method: Method, design: Design, encoder: Encoder) -> Running:
    names = design.names
    identification.check_values(method.loss, design)
    identification.check_variation(method.loss, design)
    rows = stack([batch_of(design, names.controls)])
    state = engine.start(method, rows, names)
    return Running(encoder, names.controls, design.notes, state)


def _run(
    method: Method, running: Running, chunk: pd.DataFrame
) -> tuple[Running, KeptRows]:
    """Take every whole batch that the pending rows and the chunk make."""
    encoder = running.encoder.with_levels_of(chunk)
    selected = encoder.select(chunk, clip=True)
    if not len(selected.table):
        return running, selected
    notes, found = running.notes, source_notes(selected)
    design = encoder.assemble(selected)
    if len(selected.table) >= _ENOUGH:  # in fewer rows, any value can look odd
        # Among many chunks, some would have a far value by chance.
        tails = tails_of(selected, encoder, design)
        for note in influence_notes(tails, encoder, codes_only=True):
            if all(note.kind != old.kind for old in notes):
                found.append(replace(note, text=f"In one chunk, {note.text}"))
        notes = tuple(dict.fromkeys([*notes, *found]))[:_MOST_NOTES]
    _width(method, design)
    identification.check_values(method.loss, design)
    controls = running.controls + _late(design, running.controls)
    rows, state = batch_of(design, controls), running.state
    parts, start = [running.pending] if running.pending else [], 0
    for stop in range(BATCH_SIZE - sum(map(len, parts)), len(rows) + 1, BATCH_SIZE):
        batch = stack([*parts, rows.take(slice(start, stop))])
        state, parts, start = engine.advance(method, state, batch), [], stop
    if start < len(rows):
        parts.append(rows.take(slice(start, None)))
        # Try a step now, so that an error is raised by the chunk that causes it.
        if engine.could_diverge(method, state, parts[-1]):
            engine.advance(method, state, stack(parts))
    pending = stack(parts) if parts else None
    clipped = Counter(running.clipped) + Counter(
        {n: beyond_bounds(e, selected.table) for n, e in encoder.expressions.items()}
    )
    return Running(encoder, controls, notes, state, pending, dict(clipped)), selected


def _late(design: Design, known: tuple[str, ...]) -> tuple[str, ...]:
    """Give the new columns in the order in which rows first use them."""
    if len(known) == len(design.names.controls):
        return ()
    new = tuple(sorted(set(design.names.controls).difference(known)))
    used = batch_of(design, new).controls != 0
    order = np.argsort(used.argmax(axis=0), kind="stable")
    return tuple(new[j] for j in order if used[:, j].any())


def _width(method: Method, design: Design) -> int:
    """Count the controls' columns, and refuse too many."""
    names = design.names
    if len(names.controls) > MAX_CONTROLS:
        widest = max(names.control_terms, key=lambda term: term.stop - term.start)
        raise DataError(
            f"The controls have {len(names.controls):,} columns, and a stream takes "
            f"at most {MAX_CONTROLS:,}. The widest term, {widest.name}, has "
            f"{widest.stop - widest.start:,}. Merge rare levels, or use "
            f"{batch_model(method.loss)}, which can absorb() them."
        )
    return len(names.controls)


def batch_model(loss: NamedLoss) -> str:
    """Name the call that fits this loss's model to rows in memory."""
    family = {"poisson": "poisson", "logistic": "binomial"}.get(loss.name)
    return f'orthoreg.plr(..., family="{family}")' if family else "orthoreg.plr"


def _too_few(method: Method, stream: Stream | None, needed: int) -> DataError:
    nobs = stream.nobs if stream else 0
    text = (
        f"The stream is warming up: it has {diagnose.rows(nobs)}, and needs "
        f"{needed - nobs:,} more before it can give results."
    )
    if stream and stream.dropped.missing:
        text += f" It dropped {stream.dropped.missing:,} for missing values in "
        text += f"{listing(list(stream.dropped.by_column))}."
    return DataError(f"{text} For a small sample, use {batch_model(method.loss)}.")
