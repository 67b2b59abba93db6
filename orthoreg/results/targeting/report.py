"""What learnt effects and rules have in common: they print, and they save."""

import os
from abc import ABC, abstractmethod
from typing import IO, Any

from orthoreg import saved
from orthoreg.results.tables import Summary


class SavedReport(ABC):
    """A record that shows as its summary."""

    @abstractmethod
    def summary(self) -> Summary:
        """Summarise it."""

    def save(self, fname: str | os.PathLike[str] | IO[bytes]) -> None:
        """Save it for ``statsmodels.api.load``, without the fit's rows.

        Parameters
        ----------
        fname : path or file
            Where to write.
        """
        saved.write(self, fname)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __reduce__(self) -> Any:
        return saved.reduce(self)
