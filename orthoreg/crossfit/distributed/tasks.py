"""Map and reduce over Dask's delayed objects."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeVar

from orthoreg.blocks import Blocks
from orthoreg.errors import OrthoregError
from orthoreg.extras import require

dask, distributed = require("dask", "dask"), require("distributed", "dask")
T = TypeVar("T")
_FAN_IN = 8


def each(function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """Delay one call per partition. Bind what all calls share with ``partial``."""
    call = dask.delayed(function, pure=False)
    return [call(*own) for own in zip(*arguments, strict=True)]


def merged(parts: Sequence[Any], merge: Callable[[Any, Any], Any]) -> Any:
    """Delay a merge in a fixed tree, so that rounding does not depend on timing."""
    while len(parts) > 1:
        groups = [parts[i : i + _FAN_IN] for i in range(0, len(parts), _FAN_IN)]
        parts = each(partial(reduce, merge), groups)
    return parts[0]


def unsupported(what: str, remedy: str = "") -> OrthoregError:
    """Refuse something by name."""
    remedy = remedy or "Use a pandas frame, such as data.compute()."
    return OrthoregError(f"{what} is not supported for Dask frames. {remedy}")


def _active_client() -> Any:
    try:
        return distributed.default_client()
    except ValueError:
        return None


@dataclass(eq=False)
class Partitions(Blocks[Any]):
    """Blocks that Dask computes on demand, as `function` of those of `parents`.

    Kept ones are persisted by the first pass that needs them. Dask remembers how they
    were made, and makes them again if a worker is lost.
    """

    parts: Sequence[Any] | None = None  # delayed objects, once they are known
    function: Any = None
    parents: tuple["Partitions", ...] = ()
    kept: bool = False
    client: Any = field(default_factory=_active_client)

    def map(self, function: Callable[..., Any], *others: Any) -> "Partitions":
        """Apply `function` to each block, when it is needed."""
        return Partitions(None, function, (self, *others))

    def reduce(
        self, function: Callable[[Any], T], merge: Callable[[T, T], T] = operator.add
    ) -> T:
        """Apply `function` to each block, and merge the results in order."""
        if self.client is not None and self.client.status != "running":
            raise OrthoregError(
                "This needs the residuals, which were on a Dask cluster that has been "
                "closed. Call it before closing the client, or fit again."
            )
        built: dict[Partitions, Sequence[Any]] = {}
        result = merged(each(function, self._build(built)), merge)
        if kept := [node for node in built if node.kept]:
            result, *held = dask.persist(result, *(built[node] for node in kept))
            for node, parts in zip(kept, held, strict=True):
                node.parts, node.function, node.parents = parts, None, ()
        return result.compute()

    def keep(self) -> "Partitions":
        """Hold the blocks on the workers."""
        return replace(self, kept=True)

    def beside(self, values: Sequence[Any]) -> "Partitions":
        """Give one value to each block."""
        return Partitions([dask.delayed(value, traverse=False) for value in values])

    def first(self, count: int) -> "Partitions":
        """Give the first blocks only."""
        return Partitions(self._build({})[:count])

    def _build(self, built: dict["Partitions", Sequence[Any]]) -> Sequence[Any]:
        if self.parts is not None:
            return self.parts
        if self not in built:
            built[self] = each(self.function, *(p._build(built) for p in self.parents))
        return built[self]

    def __reduce__(self) -> Any:
        # A task's closure may mention its sample, but never reads other blocks.
        return Partitions, ((), None, (), False, None)
