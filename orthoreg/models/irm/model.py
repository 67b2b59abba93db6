"""The public face of the average effects: `irm`."""

from numbers import Real
from typing import Any

import numpy as np
from patsy import EvalEnvironment

from orthoreg.errors import OrthoregError
from orthoreg.models.base import CrossFitGMM, refuse_unknown
from orthoreg.models.irm.assignment import Assignment
from orthoreg.models.irm.estimand import Interactive
from orthoreg.models.irm.report import NAMES


def irm(
    formula: str,
    data: Any,
    *,
    estimand: str = "ate",
    propensity: Any = None,
    clip: float | None = None,
    trim: float = 0.0,
    calibrate: bool = True,
    normalize: bool = True,
    cluster: Any = None,
    weights: Any = None,
    freq_weights: Any = None,
    panel: Any = None,
    subset: Any = None,
    missing: str | None = None,
    eval_env: int | EvalEnvironment = 0,
    **unknown: Any,
) -> CrossFitGMM:
    """Build a model of the average effect of a yes/no treatment, or of several arms.

    The effect may differ freely between rows. The estimate is doubly robust (augmented
    inverse probability weighting), with cross-fitted propensities and outcome models.

    Parameters
    ----------
    formula : str
        Such as ``"assets ~ treat(eligible) + nuisance(...)"``. ``treat(C(arm))`` sets
        each arm against the first, ``treat(d):C(g)`` gives effects by group, and a
        yes/no ``instrument(z)`` gives the local average effect. With
        ``ratio(orders, visits)`` on the left, the effect is on a ratio of two means.
    data : DataFrame
        A pandas, Dask or polars frame, or an Arrow table. It is never changed.
    estimand : {"ate", "att", "atu", "overlap"}
        The average effect over all rows, the treated, the untreated, or the rows
        weighted by m(1 − m), where m is the propensity. With labels, ``"att"`` and
        ``"atu"`` need the untreated named: ``treat(C(arm, Treatment("usual")))``.
    propensity : float, str or dict, optional
        In an experiment, the chance of treatment that the design gave: a number, a
        column, or a dict of these by arm. With an instrument, it is the instrument's.
        It is neither learnt nor calibrated, and the arms' sizes are tested against it.
    clip : float, optional
        Keep propensities between `clip` and 1 − `clip`. By default the bounds follow
        the arms' sizes and their rows' most extreme propensities.
    trim : float
        Leave out the rows with a propensity above 1 − `trim` or below `trim`; only
        the former for ``"att"``, and the latter for ``"atu"``. The estimate is then
        about the other rows only.
    calibrate : bool
        Calibrate the out-of-fold propensities, by Platt scaling.
    normalize : bool
        Divide each arm's weights by their mean.
    cluster, weights, freq_weights, panel, subset, missing, eval_env
        As in `plr`. Weights also say which population the average is over.

    Returns
    -------
    GMM
        A model with the same ``fit`` as `plr`'s.

    Examples
    --------
    >>> import orthoreg, pandas as pd
    >>> x, u, noise = np.random.default_rng(0).normal(size=(3, 4000))
    >>> data = pd.DataFrame({"x": x, "d": x + 2 * u > 0})
    >>> data["y"] = x + (1 + x) * data["d"] + noise / 2
    >>> orthoreg.irm("y ~ treat(d) + nuisance(x)", data).fit().params.round(1).tolist()
    [1.0]
    """
    refuse_unknown(unknown, irm, "irm")
    if str(estimand).lower() not in NAMES:
        raise OrthoregError(
            'estimand must be "ate", the average effect, "att" or "atu", that on the '
            f'treated or the untreated, or "overlap", not {estimand!r}. instrument(z) '
            "gives the local average effect."
        )
    for name, value in (("clip", 0.0 if clip is None else clip), ("trim", trim)):
        if not isinstance(value, Real) or not 0 <= value < 0.5:
            raise OrthoregError(f"{name} must be from 0 to below 0.5, not {value!r}.")
    for name, flag in (("calibrate", calibrate), ("normalize", normalize)):
        if not isinstance(flag, bool | np.bool_):
            raise OrthoregError(f"{name} must be True or False, not {flag!r}.")
    known = None if propensity is None else Assignment.read(propensity)
    flags = bool(calibrate), bool(normalize)
    return CrossFitGMM.build(
        Interactive(estimand.lower(), known, clip, trim, *flags),
        formula,
        data,
        eval_env,
        cluster=cluster,
        weights=weights,
        freq_weights=freq_weights,
        panel=panel,
        subset=subset,
        missing=missing,
    )
