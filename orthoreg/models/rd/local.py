"""Local polynomials at a cutoff, by rdrobust (Calonico, Cattaneo and Titiunik 2014)."""

import contextlib
import io
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.extras import require
from orthoreg.notes import Note

KERNELS = "triangular", "epanechnikov", "uniform"


@dataclass(frozen=True)
class Local:
    """The options of the local fit."""

    bandwidth: float | None
    kernel: str
    degree: int

    def weights(self, distances: Floats) -> Floats:
        """Give the kernel at some distances, which are in bandwidths."""
        power = dict(zip(KERNELS, (1, 2, np.inf), strict=True))[self.kernel]
        return 1 - np.minimum(np.abs(distances), 1) ** power

    def fit(
        self, rows: Design, x: Floats, y: Floats, **options: Any
    ) -> tuple[Any, list[Note]]:
        """Give rdrobust's output for a cutoff of zero, and what it said, as notes."""
        rdrobust = require("rdrobust", "rd").rdrobust
        options |= {"h": self.bandwidth, "p": self.degree, "kernel": self.kernel}
        options["cluster"] = rows.clusters[0].codes if rows.clusters else None
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            contextlib.redirect_stdout(io.StringIO()) as printed,
            np.errstate(all="ignore"),
        ):
            try:
                found = rdrobust(y, x, weights=rows.weights, **options)
            except Exception as error:  # it raises plain ones
                raise _unfitted(str(error)) from error
        if not (np.isfinite(found.coef.iat[2, 0]) and np.isfinite(found.se.iat[2, 0])):
            raise _unfitted("The estimate or its error is not finite.")
        own = [str(one.message) for one in caught if one.category is UserWarning]
        notes = [Note(f"rdrobust: {text}", warning=True) for text in own]
        return found, notes + [
            Note(f"rdrobust: {text}")
            for text in printed.getvalue().splitlines()
            if text
        ]


def _unfitted(reason: str) -> DataError:
    return DataError(
        f"rdrobust could not fit the cutoff: {reason.rstrip('.')}. Near it, each side "
        "needs several values of the running variable, and an outcome that varies. Try "
        "a wider bandwidth=."
    )
