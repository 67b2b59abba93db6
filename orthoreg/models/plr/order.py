"""A moment's order of orthogonality, measured from its bias."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.gmm import Moment, find, solve
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.plr.comparison import compare
from orthoreg.models.plr.moments import First
from orthoreg.models.plr.plan import resolve

_NAMES = Names("outcome", ("treatment",))
# The controls take three values. The errors in u and in e at each are lopsided and
# off centre, so that none of their joint cumulants vanishes by symmetry.
_CHANCES = np.array([0.62, 0.27, 0.11])
_IN_TREATMENT = np.array([-0.21, 0.55, 2.8])
_IN_OUTCOME = np.array([0.13, -0.42, 2.9])
_SIZES = 0.5 ** np.arange(1, 21)
_ROUNDING = 1e-13  # of an estimate, in standard deviations of its influence
_MAX_SE_RATIO = 1e6  # a ratio of standard errors that only rounding keeps finite
_LAW_ROWS = 1000  # Stein's φ depends on the number of rows
_MAX_POINTS = 3_000_000
_MIN_SAMPLE = 10
_STEP, _REACH = 1 / 16, 5.0  # of the tanh-sinh rule, whose tails then reach 1e-100


@dataclass(frozen=True, eq=False)
class Orthogonality:
    """What `orthogonality_order` measured.

    Attributes
    ----------
    identified : bool
        Whether the moment determines the effect under this noise, with a finite
        variance. If not, the next three are None and `bias` is empty.
    order : int or None
        k, if the bias shrinks as the power k + 1 of the first stage's error. At 0 the
        moment is not orthogonal.
    estimate : float or None
        Its solution without first-stage error, which should be the true effect.
    se_ratio : float or None
        Its standard error over first order's, without first-stage error.
    bias : Series
        The change in the solution, by the size of the first stage's error as a share
        of each noise's standard deviation. It ends where rounding would show.
    """

    identified: bool
    order: int | None
    estimate: float | None
    se_ratio: float | None
    bias: pd.Series


def orthogonality_order(
    moment: Any, noise: Any, *, outcome_noise: Any = None, effect: float = 1.0
) -> Orthogonality:
    """Measure a moment's order of orthogonality, from how its bias scales.

    The moment is solved in a partially linear model with one treatment, whose two
    first stages carry errors that are halved again and again. A bias that falls
    2^(k + 1)-fold each time is of order k. Means are sums over every combination of
    the noises and the errors, so nothing is random.

    Parameters
    ----------
    moment : str, moment, callable or list
        As in ``fit``, but not ``"auto"``, and without ``by=`` or per-row values. A
        function must be smooth. Known constants must be exact for `noise`: rounded
        ones do lower the order.
    noise : array_like or scipy.stats distribution
        The treatment's noise, which is centred here. A sample is taken as the law
        itself, and identifies the moment if a fit to that many rows would say so.
    outcome_noise : array_like or scipy.stats distribution, optional
        The same for the outcome. The default is skewed, with variance one, so that a
        moment gets no credit for a symmetry that the model does not promise.
    effect : float
        The true effect.

    Returns
    -------
    Orthogonality

    Raises
    ------
    OrthoregError
        If the bias follows no whole power of the error before rounding hides it.

    References
    ----------
    Mackey, Syrgkanis and Zadik (2018), arXiv 1711.00342.

    Examples
    --------
    >>> from scipy import stats
    >>> orthogonality_order("skewness", stats.expon()).order
    2
    >>> orthogonality_order("skewness", stats.norm()).identified
    False
    >>> def naive(params, v, u):
    ...     return (v - u @ params) * u[:, 0] ** 2
    >>> orthogonality_order(naive, stats.expon()).order
    0
    """
    chosen = _read(moment)
    if not isinstance(effect, Real) or not np.isfinite(effect):
        raise OrthoregError(f"effect must be a finite number, not {effect!r}.")
    points, chances = special.roots_laguerre(8)  # an exponential law, on few points
    outcome = _Law(points - 1, chances)
    if outcome_noise is not None:
        outcome = _read_law(outcome_noise, "outcome_noise")
    model = _Model(_read_law(noise, "noise"), outcome, float(effect))
    # Heavy tails overflow, which shows as a standard error that is not finite.
    with np.errstate(all="ignore"):
        if (exact := _without_error(chosen, model)) is None:
            return Orthogonality(False, None, None, None, _series({}))
        estimate, se_ratio, spread = exact
        precision = max(_ROUNDING, 10 * model.noise.error, 10 * outcome.error)
        floor = precision * (spread + abs(estimate) * max(se_ratio, 1.0))
        bias = _biases(chosen, model, estimate, floor)
    return Orthogonality(True, _order(bias, chosen.name), estimate, se_ratio, bias)


@dataclass(frozen=True)
class _Law:
    """A noise with mean zero."""

    points: Floats
    chances: Floats
    nobs: int | None = None  # if it is a sample
    error: float = 0.0  # the relative error of its variance

    @property
    def spread(self) -> float:
        """The standard deviation."""
        return float(np.sqrt(self.chances @ self.points**2))


def _read_law(noise: Any, argument: str) -> _Law:
    """Centre a sample or a scipy distribution, or refuse it."""
    wanted = (
        f"{argument} needs one column of {_MIN_SAMPLE} or more finite numbers that "
        "vary, or a distribution with a finite variance, such as scipy.stats.expon()."
    )
    nobs, variance = None, None
    try:
        if hasattr(noise, "ppf"):
            variance = float(noise.var())
            points, chances = (_atoms if hasattr(noise, "pmf") else _nodes)(noise)
        else:
            values = np.squeeze(np.asarray(noise, dtype=float))
            nobs = values.size if values.ndim == 1 else 0
            points, chances = np.unique(values, return_counts=True)
    except (TypeError, ValueError) as error:
        raise OrthoregError(wanted) from error
    usable = nobs >= _MIN_SAMPLE if nobs is not None else 0 < (variance or 0) < np.inf
    if not (usable and len(points) > 1 and np.isfinite(points).all()):
        raise OrthoregError(wanted)
    chances = chances / chances.sum()
    points = points - chances @ points
    gap = 0.0 if variance is None else abs(chances @ points**2 / variance - 1)
    return _Law(points, chances, nobs, gap)


def _atoms(law: Any) -> tuple[Floats, Floats]:
    family = getattr(law, "dist", law)
    if hasattr(family, "xk"):
        return family.xk.astype(float), family.pk
    low, high = law.ppf([1e-15, 1 - 1e-15])
    points = np.arange(low, high + 1)
    return points, law.pmf(points)


def _nodes(law: Any) -> tuple[Floats, Floats]:
    """Integrate over each half's quantiles, which may be singular at either end."""
    t = np.arange(-3.0, _REACH, _STEP)
    tail = special.expit(-np.pi * np.sinh(t))
    chances = np.tile(np.cosh(t) * tail * special.expit(np.pi * np.sinh(t)), 2)
    with np.errstate(all="ignore"):
        points = np.concatenate([law.ppf(tail / 2), law.isf(tail / 2)])
    # Some distributions cannot invert so far into their tails.
    keep = np.isfinite(points)
    return points[keep], chances[keep]


@dataclass(frozen=True)
class _Model:
    noise: _Law
    outcome: _Law
    effect: float

    def __post_init__(self) -> None:
        counts = len(self.noise.points), len(self.outcome.points)
        if counts[0] * counts[1] * len(_CHANCES) > _MAX_POINTS:
            raise OrthoregError(
                f"The two noises have {counts[0]:,} and {counts[1]:,} distinct values, "
                "too many to combine. Pass fewer rows, or round them."
            )

    def residuals(self, size: float) -> Sample:
        """Give the residuals' law when the first stages err by `size`."""
        eta, epsilon, x = np.ix_(self.noise.points, self.outcome.points, np.arange(3))
        u = eta + size * self.noise.spread * _IN_TREATMENT[x]
        v = self.effect * u + epsilon + size * self.outcome.spread * _IN_OUTCOME[x]
        chances = np.outer(np.outer(self.noise.chances, self.outcome.chances), _CHANCES)
        u = np.broadcast_to(u, v.shape).reshape(-1, 1)
        # Each point stands for its share of a sample.
        nobs = self.noise.nobs or _LAW_ROWS
        counts = np.maximum(nobs * chances.ravel(), np.finfo(float).tiny)
        rows = Residuals(v.ravel(), u, u[:, :0], counts, frequencies=counts)
        return Sample(InMemory(rows), _NAMES, nobs, nobs, Covariance())


def _read(moment: Any) -> Moment:
    plan = resolve(moment, _NAMES)
    if plan.moment is None:
        raise OrthoregError(
            '"auto" is a choice between moments, and has no order of its own. Name '
            'one, such as "first" or "stein".'
        )
    if plan.requests:
        raise OrthoregError(
            f"The moment {plan.moment.name} reads values per row, and there are no "
            "rows here. Measure it for one group's noise, without by= and with numbers "
            "as noise_moments."
        )
    return plan.moment


def _without_error(moment: Moment, model: _Model) -> tuple[float, float, float] | None:
    """Give the solution, its se ratio and its influence's spread, if identified."""
    sample = model.residuals(0.0)
    first = solve(First(), sample)
    try:
        found = compare([moment], [sample], [first], moment.name)[moment.name]
    except (IdentificationError, np.linalg.LinAlgError):
        return None
    std_err = float(found.std_err[0])
    ratio = std_err / float(np.sqrt(first.cov[0, 0]))
    if not ratio < _MAX_SE_RATIO or (model.noise.nobs and not found.identified):
        return None
    return float(found.params[0]), ratio, std_err * np.sqrt(sample.nobs)


def _biases(moment: Moment, model: _Model, estimate: float, floor: float) -> pd.Series:
    found: dict[float, float] = {}
    for size in _SIZES:
        sample = model.residuals(size)
        try:
            bias = find(moment.name, moment.bind(sample), sample).params[0] - estimate
        except IdentificationError:
            continue  # a large error can leave a nonlinear moment without a root
        if not abs(bias) > floor:
            break
        found[size] = bias
    return _series(found)


def _order(bias: pd.Series, name: str) -> int:
    """Read the order off the smallest errors, where the leading power rules."""
    if len(bias) < 2:
        raise OrthoregError(
            f"Under this noise, the bias of the moment {name} is too small to tell "
            "from rounding, so its order cannot be measured. Try lighter tails."
        )
    sizes, values = bias.index.to_numpy()[-3:], np.abs(bias.to_numpy()[-3:])
    powers = np.diff(np.log(values)) / np.diff(np.log(sizes))
    power = round(powers[-1])
    if power < 1 or abs(powers[-1] - power) > 0.25 or abs(powers[0] - power) > 0.5:
        raise OrthoregError(
            f"The bias of the moment {name} settles on no whole power of the first "
            f"stage's error (the last are {powers.round(2)}). Check that the moment "
            "is smooth, or try another noise."
        )
    return power - 1


def _series(bias: dict[float, float]) -> pd.Series:
    index = pd.Index(list(bias), dtype=float, name="error")
    return pd.Series(list(bias.values()), index, float, "bias")
