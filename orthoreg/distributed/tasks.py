"""Map and reduce over Dask's delayed objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, TypeVar

from orthoreg.errors import OrthoregError
from orthoreg.extras import require
from orthoreg.inference.residuals import Residuals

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


@dataclass(frozen=True)
class OnWorkers:
    """Residuals that stay where they were computed.

    Dask keeps the tasks that made them, and runs those again if a worker is lost.
    """

    parts: Sequence[Any]
    client: Any = field(default_factory=_active_client)

    def reduce(
        self, function: Callable[[Residuals], T], merge: Callable[[T, T], T]
    ) -> T:
        """Apply `function` to every block, and merge the results."""
        if self.client is not None and self.client.status != "running":
            raise OrthoregError(
                "This needs the residuals, which were on a Dask cluster that has been "
                "closed. Call it before closing the client, or fit again."
            )
        return merged(each(function, self.parts), merge).compute()

    def __reduce__(self) -> Any:
        # A task's closure may mention its sample, but never reads other blocks.
        return OnWorkers, ((), None)
