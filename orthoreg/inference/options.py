"""The options of ``fit`` that choose a `Covariance`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg.errors import DataError, OrthoregError
from orthoreg.inference.covariance import KERNELS, Covariance
from orthoreg.notes import listing

_KEYWORDS = {
    "HC0": (),
    "HC1": (),
    "cluster": ("groups", "use_correction", "df_correction"),
    "CR3": ("groups", "use_correction", "df_correction"),
    "HAC": ("maxlags", "kernel", "use_correction", "time"),
}


@dataclass(frozen=True)
class CovarianceOptions:
    """The covariance that was asked for, before the rows are known."""

    kind: str
    use_t: bool
    use_correction: bool
    df_correction: bool = True
    groups: Any = None
    maxlags: int | None = None
    kernel: str = "bartlett"
    jackknife: bool = False  # "CR3", whose kind is "cluster"
    time: Any = None

    def check_ways(self, count: int) -> None:
        """Refuse the jackknife for more than one way of clustering."""
        if self.jackknife and count > 1:
            raise OrthoregError(
                'cov_type="CR3" is for one way of clustering. Cluster by the way with '
                'fewer clusters, or use cov_type="cluster" for both.'
            )


def read_options(
    cov_type: Any, cov_kwds: Any, use_t: Any, clustered: bool
) -> CovarianceOptions:
    """Check the options; `clustered` says whether the model has clusters."""
    if not isinstance(cov_kwds, Mapping | None):
        raise OrthoregError(f"cov_kwds must be a dict, not {cov_kwds!r}.")
    keywords = dict(cov_kwds or {})
    if cov_type is None:
        cov_type = "cluster" if clustered else "HC1"
    kind = {name.lower(): name for name in _KEYWORDS}.get(str(cov_type).lower())
    if kind is None:
        allowed = listing([repr(name) for name in _KEYWORDS])
        raise OrthoregError(f"cov_type={cov_type!r} is unknown. Use one of {allowed}.")
    if unknown := [key for key in keywords if key not in _KEYWORDS[kind]]:
        raise OrthoregError(
            f"cov_kwds has {listing(unknown)}, which cov_type={kind!r} does not use. "
            f"It takes {listing(_KEYWORDS[kind]) or 'no keywords'}."
        )
    asked, kind = kind, "cluster" if kind == "CR3" else kind
    if kind == "cluster" and not clustered and keywords.get("groups") is None:
        raise OrthoregError(
            f'cov_type="{asked}" needs clusters: pass cluster= to the model, or '
            'cov_kwds={"groups": ...} to fit.'
        )
    if kind == "HAC" and clustered:
        raise OrthoregError(
            'cov_type="HAC" would ignore the model\'s cluster=. Leave out one of them: '
            "clustering by unit already allows for any autocorrelation."
        )
    keywords["use_t"] = kind == "cluster" if use_t is None else use_t
    keywords.setdefault("use_correction", kind in ("HC1", "cluster"))
    for key in ("use_t", "use_correction", "df_correction"):
        if not isinstance(keywords.get(key, True), bool | np.bool_):
            raise OrthoregError(f"{key} must be True or False, not {keywords[key]!r}.")
    if kind == "HAC":
        keywords["kernel"] = _kernel(keywords.get("kernel", "bartlett"))
        _check_lags(keywords.get("maxlags"), keywords["kernel"])
    return CovarianceOptions(kind, **keywords, jackknife=asked == "CR3")


def _kernel(kernel: Any) -> str:
    for name, function in KERNELS.items():
        if kernel is function or (isinstance(kernel, str) and kernel == name):
            return name
    raise OrthoregError(f'kernel must be "bartlett" or "uniform", not {kernel!r}.')


def _check_lags(maxlags: Any, kernel: str) -> None:
    if maxlags is None and kernel != "bartlett":
        raise OrthoregError(f'The {kernel} kernel needs cov_kwds={{"maxlags": ...}}.')
    whole = isinstance(maxlags, int | np.integer) and not isinstance(maxlags, bool)
    if maxlags is not None and not (whole and maxlags >= 0):
        raise OrthoregError(f"maxlags must be a count of 0 or more, not {maxlags!r}.")


def small_sample_correction(
    options: CovarianceOptions,
    nobs: int,
    n_fitted: int,
    n_clusters: tuple[int, ...] = (),
    maxlags: int = 0,
) -> Covariance:
    """Fix the small-sample correction, as statsmodels and pyfixest do.

    `n_fitted` counts the effects and the absorbed levels. Controls cost no degrees
    of freedom, because their coefficients are fitted on the other folds.
    """
    if nobs <= n_fitted:
        raise DataError(
            f"{nobs:,} rows leave no degrees of freedom for {n_fitted:,} effects and "
            "absorbed levels."
        )
    options.check_ways(len(n_clusters))
    correction = nobs / (nobs - n_fitted)
    if options.kind == "cluster":
        fewest = min(n_clusters)
        correction = fewest / (fewest - 1) * (nobs - 1) / (nobs - n_fitted)
    return Covariance(
        options.kind,
        correction if options.use_correction else 1.0,
        n_clusters if options.kind == "cluster" else (),
        maxlags,
        options.kernel,
        options.jackknife,
    )
