"""The errors and the warning that orthoreg raises."""


class OrthoregError(ValueError):
    """Base class of our errors; raised itself for an option that is not allowed."""


class FormulaError(OrthoregError):
    """The formula does not parse, names no such column, or gives clashing roles."""


class DataError(OrthoregError):
    """The data cannot be used as they are."""


class IdentificationError(OrthoregError):
    """The data cannot tell the effect apart from the controls."""


class OrthoregWarning(UserWarning):
    """Evidence against the estimate. Its text is also in ``results.notes``."""
