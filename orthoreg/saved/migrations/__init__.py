"""From each saved format to the next, on plain data.

A step takes one record's node, a dict of its keys with its kind under "$", and gives
the node of the next format, which may be of another kind. The nodes inside it have
been migrated already. Steps name no class, so they never need to change.

A renamed field needs no step (see `schema`), and nor does a new key with a default.
"""

from orthoreg.saved.migrations import (  # noqa: F401
    format1,
    format2_did,
    format2_encoder,
    format2_families,
    format2_groups,
    format2_levels,
    format2_predictors,
    format2_results,
    format2_streams,
)
from orthoreg.saved.migrations.nodes import upgrade

__all__ = ["upgrade"]
