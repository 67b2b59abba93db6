"""A progress bar that stays out of logs and of short fits."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
_DELAY = 2.0  # seconds


def _interactive() -> bool:
    terminal = getattr(sys.stderr, "isatty", lambda: False)()
    return bool(terminal) or "ipykernel" in sys.modules


def track(items: Iterable[_Item], total: int, progress: bool | None) -> Iterator[_Item]:
    """Yield `items`, with a bar: always, never, or for None once they prove slow."""
    iterator, done, start = iter(items), 0, time.monotonic()
    if progress is None and _interactive():
        for item in iterator:
            yield item
            done += 1
            if progress := done < total and time.monotonic() - start > _DELAY:
                break
    if not progress:
        yield from iterator
        return
    from tqdm import tqdm

    with tqdm(desc="Cross-fitting", total=total, initial=done, unit="fit") as bar:
        for item in iterator:
            bar.update()
            yield item
