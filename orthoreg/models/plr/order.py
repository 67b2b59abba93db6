"""A moment's order of orthogonality, measured from its bias."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.inference.conditions import Moment
from orthoreg.inference.covariance import Covariance, Scores
from orthoreg.inference.gmm import find, solve
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.models.plr import laws
from orthoreg.models.plr.comparison import compare
from orthoreg.models.plr.first import First
from orthoreg.models.plr.plan import resolve

_NAMES = Names("outcome", ("treatment",))
# The controls take three values. The errors in u and in e at each are lopsided and
# off centre, so that none of their joint cumulants vanishes by symmetry.
_CHANCES = np.array([0.62, 0.27, 0.11])
_IN_TREATMENT = np.array([-0.21, 0.55, 2.8])
_IN_OUTCOME = np.array([0.13, -0.42, 2.9])
_SIZES = 0.5 ** np.arange(1, 21)
_ROUNDING = 1e-13  # of an estimate, in standard deviations of its influence
_HOPELESS = 1e6  # a ratio of standard errors that only rounding keeps finite
_LAW_ROWS = 1000  # Stein's φ depends on the number of rows
_MAX_POINTS = 3_000_000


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
    outcome = laws.exponential()
    if outcome_noise is not None:
        outcome = laws.read(outcome_noise, "outcome_noise")
    model = _Model(laws.read(noise, "noise"), outcome, float(effect))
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
class _Population(Sample):
    """Rows whose weights are chances, standing for a sample of `nobs`."""

    def cov(self, scores: Scores) -> Floats:
        def square(rows: Residuals) -> Floats:
            values = scores(rows)
            return rows.weighted(values).T @ values

        return self.total(square) / self.nobs


@dataclass(frozen=True)
class _Model:
    noise: laws.Law
    outcome: laws.Law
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
        rows = Residuals(v.ravel(), u, u[:, :0], chances.ravel())
        nobs = self.noise.nobs or _LAW_ROWS
        return _Population(InMemory(rows), _NAMES, nobs, 1.0, Covariance())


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
    if not ratio < _HOPELESS or (model.noise.nobs and not found.identified):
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
