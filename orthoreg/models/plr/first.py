"""These names live in `orthoreg.models.plr.moments`."""

from orthoreg.models.plr.moments import First  # noqa: F401
