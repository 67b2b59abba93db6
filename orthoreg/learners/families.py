"""Read a GLM family, and check that an outcome lies in its range."""

import copy
from typing import Any

from statsmodels.genmod.families import (
    Binomial,
    Family,
    Gamma,
    Gaussian,
    InverseGaussian,
    Poisson,
)

from orthoreg._typing import Floats
from orthoreg.errors import DataError, OrthoregError

_FAMILIES = {"gaussian": Gaussian, "poisson": Poisson, "binomial": Binomial}


def read_family(value: Any) -> Family:
    """Give the statsmodels family that a name, or a family itself, stands for."""
    if isinstance(value, Family):
        family = copy.deepcopy(value)
        if isinstance(family, Binomial):
            family.n = 1  # statsmodels' GLM leaves its own rows' trials here
        return family
    if isinstance(value, str) and value.lower() in _FAMILIES:
        return _FAMILIES[value.lower()]()
    raise OrthoregError(
        'family must be "gaussian", "poisson", "binomial" or an instance of a '
        f"statsmodels family, such as sm.families.Poisson(), not {value!r}."
    )


def check_outcome(
    family: Family, y: Floats, name: str, loss: str | None = None
) -> None:
    """Refuse outcomes outside the family's range.

    A stream passes the name of its `loss`. Its yes/no outcomes cannot be shares.
    """
    if isinstance(family, Gaussian):
        return
    if isinstance(family, Binomial) and loss:
        bad, rule = (y != 0) & (y != 1), "0 and 1, or booleans"
    elif isinstance(family, Binomial):
        bad, rule = (y < 0) | (y > 1), "values from 0 to 1, or booleans"
    elif isinstance(family, Gamma | InverseGaussian):
        bad, rule = y <= 0, "values above 0"
    else:
        bad, rule = y < 0, "values of 0 or more"
    if bad.any():
        chosen = f'loss="{loss}"' if loss else f"The {type(family).__name__} family"
        raise DataError(
            f"{chosen} needs {rule}, but the outcome {name} has {bad.sum():,} other "
            f"value{'s' * int(bad.sum() > 1)}, such as {y[bad][0]:g}. Recode or drop "
            f"those rows, or choose another {'loss' if loss else 'family'}."
        )
