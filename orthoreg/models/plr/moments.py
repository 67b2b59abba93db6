"""The built-in moments: first order, and those beyond it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.design import Names
from orthoreg.errors import DataError, OrthoregError
from orthoreg.inference.covariance import pair, sum_by, sums_by
from orthoreg.inference.gmm import Conditions, Moment, Request
from orthoreg.inference.projection import Equations, ScoreConditions, solved
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.inference.strength import cross_products
from orthoreg.linalg import inverse
from orthoreg.models.plr import basis, known
from orthoreg.models.plr.basis import Products, SmoothConditions
from orthoreg.saved import record

_MAX_EXPONENT = 140
MAX_POWER = 8
MAX_STEIN_ORDER = 4


class First(Moment):
    """The partialling-out moment, E[(v − θ′u) z] = 0.

    z is the instruments' residual, or u itself without instruments. It assumes
    that the product of the first stages' errors is small beside the standard
    error (Chernozhukov et al. 2018).
    """

    name = "first"

    def bind(self, sample: Sample) -> Conditions:
        """Take the residuals' cross-products."""
        mean, k = cross_products(sample), len(sample.names.treatments)
        _check_units(sample.names, np.diag(mean))

        def products(rows: Residuals) -> Floats:
            (score,) = solved(rows)
            left = rows.weighted(score.basis).T
            return np.c_[left @ score.b, left @ score.regressors, left @ score.basis]

        mean = sample.total(products) / sample.weight
        equations = Equations(np.arange(k), mean[:, 0], mean[:, 1 : 1 + k])
        return _FirstConditions((equations,), inverse(mean[:, 1 + k :])[0])


@record("conditions", "first")
@dataclass(frozen=True)
class _FirstConditions(ScoreConditions):
    weights: Floats  # those of two-stage least squares

    def cluster_losses(self, sample: Sample) -> Callable[[Floats], Floats]:
        """Allow for the change in the absorbed effects, or else in the constant.

        Without a cluster, the other rows of a level are demeaned again. That takes
        (Σz)(Σe) / (their weight) more from the scores, summing over the cluster's rows.
        """
        k, plain = len(self.parts[0].effects), super().cluster_losses(sample)

        def columns(rows: Residuals) -> Floats:
            (score,) = solved(rows)
            parts = np.ones(len(score.b)), score.b, score.regressors, score.basis
            return rows.weighted(np.column_stack(parts))

        def cells(rows: Residuals) -> list[Ints]:
            ways = (0 * rows.clusters[0], *rows.absorbed)
            return [pair(rows.clusters[0], levels) for levels in ways]

        crossing = []
        for codes, sums in sums_by(sample.blocks, columns, cells):
            cluster, level = np.divmod(codes, 2**32)
            rest = np.bincount(level, sums[:, 0])[level] - sums[:, 0]
            if (shared := np.bincount(level)[level] > 1).any():  # or else it is nested
                shift = sums[:, 2 + k :] / np.where(shared, rest, np.inf)[:, None]
                crossing.append((cluster, sums[:, 1 : 2 + k], shift))

        def losses(params: Floats) -> Floats:
            return plain(params) + sum(
                sum_by(cluster, shift * (sums @ np.append(1.0, -params))[:, None])[1]
                for cluster, sums, shift in crossing[1:] or crossing
            )

        return losses

    def start_weights(self) -> Floats:
        return self.weights

    def _to_state(self) -> dict[str, Any]:
        return super()._to_state() | {"weights": self.weights}

    @classmethod
    def _from_state(cls, parts: Any, weights: Floats) -> "_FirstConditions":  # type: ignore[override]
        return cls(ScoreConditions._from_state(parts).parts, weights)


def _check_units(names: Names, squares: Floats) -> None:
    """Refuse residuals whose products and ratios have no variance in floating point."""
    with np.errstate(divide="ignore"):
        powers = np.where(squares == 0, 0.0, np.log10(squares) / 2)
    sizes = np.abs(powers)
    if not sizes[0] + sizes[1:].max() <= _MAX_EXPONENT:
        j = int(np.argmax(sizes))
        raise DataError(
            f"{names.targets[j]} varies on a scale of about 1e{powers[j]:+.0f}, so "
            "variances would overflow or vanish. Change its units."
        )


class HigherOrder(Moment):
    """A moment e·φ(u) whose φ comes from the law of the treatment's noise."""

    higher_order = True
    r: int
    by: str | None
    noise_moments: Mapping[int, Any] | None = None  # if given, φ is not estimated

    @property
    def degree(self) -> int:
        """The highest power of u that it needs."""
        return self.r

    @property
    def key(self) -> Any:
        """The key of the groups' codes, or None."""
        return None if self.by is None else f"by={self.by!r}"

    def requests(self) -> tuple[Request, ...]:
        """Ask for the groups, or for the noise's moments that are given per row."""
        if self.noise_moments is not None:
            return known.requests(self.degree, self.noise_moments)
        return () if self.by is None else (Request(self.key, self.by, True),)

    def bind(self, sample: Sample) -> Conditions:
        """Estimate what is not known of φ."""
        if self.noise_moments is not None:
            return known.bind(self.degree, self.noise_moments, sample)
        return self.bind_on(basis.products(sample, self.degree, self.key))

    @abstractmethod
    def bind_on(self, products: Products) -> SmoothConditions:
        """Estimate φ from cross-products that several moments share."""

    def _check(self, argument: str, value: Any, limit: int) -> None:
        kind = type(self).__name__
        if not isinstance(value, int | np.integer) or not 2 <= value <= limit:
            raise OrthoregError(
                f"{kind} needs a whole number {argument} from 2 to {limit}, not "
                f'{value!r}. For first order, use moment="first".'
            )
        if self.by is not None and not isinstance(self.by, str):
            raise OrthoregError(
                f"by= takes the name of one column, not a {type(self.by).__name__}."
            )

    def _label(self, base: str) -> str:
        return base if self.by is None else f"{base} by {self.by}"


@dataclass(frozen=True, eq=False)
class Power(HigherOrder):
    """The second-order moment built on the r-th power of the treatment's residual.

    With u the treatment's residual, e the structural one and μ_j = E η^j the
    moments of the treatment's noise η::

        E[e · (u^r − μ_r − r μ_(r−1) u)] = 0

    It is identified if E η^(r+1) ≠ r μ_2 μ_(r−1), which fails for Gaussian noise.
    Moments that are estimated, or given as one number, must not depend on the
    controls, other than through `by`.

    Parameters
    ----------
    r : int
        From 2 to 8. With estimated moments, 2 is ``"skewness"`` and 3 is
        ``"kurtosis"``.
    noise_moments : mapping, optional
        Maps j to μ_j, where the noise is known by design. A value is a number, a
        column's name or one number per row of the data; with several treatments
        it holds for all, or is a mapping from each one's name. Only μ_r and
        μ_(r−1) are read. If one is absent it is estimated, except that μ_1 is
        zero. If none are given, both are estimated on centred residuals.
    by : str, optional
        A column within whose groups the moments are estimated.

    References
    ----------
    Mackey, Syrgkanis and Zadik (2018), "Orthogonal Machine Learning: Power and
    Limitations", arXiv 1711.00342.

    Examples
    --------
    >>> Power(3).name
    'kurtosis'
    >>> Power(3, noise_moments={2: 1.0, 3: -2.4}).name
    'power(3, known)'
    """

    r: int
    noise_moments: Mapping[int, Any] | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        self._check("r", self.r, MAX_POWER)
        if self.noise_moments is not None:
            if self.by is not None:
                raise OrthoregError(
                    "Power takes noise_moments= or by=, not both. For known moments "
                    "that differ by group, name a column that holds them."
                )
            known.check(self.r, self.noise_moments)

    @property
    def name(self) -> str:
        """The name in tables and in ``results.moment``."""
        if self.noise_moments is not None:
            return f"power({self.r}, known)"
        common = {2: "skewness", 3: "kurtosis"}
        return self._label(common.get(self.r, f"power({self.r})"))

    def bind_on(self, products: Products) -> SmoothConditions:
        """Estimate φ from cross-products that several moments share."""
        psi = _monomial(products, self.r)
        return basis.smooth_conditions(products, psi, 2, 1, centring=True)


@dataclass(frozen=True)
class Cumulant(HigherOrder):
    """The ratio of cumulants, which is insensitive to errors up to order r.

    With r copies of the treatment's residual u beside the outcome's, v::

        θ = cum(v, u, …, u) / cum(u, u, …, u)

    It is identified if the noise's cumulant of order r + 1 is not zero, and it
    assumes that the noise's law does not depend on the controls, other than
    through `by`. For r = 2 and 3 it equals `Power`. Its variance grows fast with r.

    Parameters
    ----------
    r : int
        From 2 to 8.
    by : str, optional
        A column within whose groups the cumulants are estimated.

    References
    ----------
    After Jin, Mackey and Syrgkanis (2025), arXiv 2507.02275.

    Examples
    --------
    >>> Cumulant(4, by="brand").name
    'cumulant(4) by brand'
    """

    r: int
    by: str | None = None

    def __post_init__(self) -> None:
        self._check("r", self.r, MAX_POWER)

    @property
    def name(self) -> str:
        """The name in tables and in ``results.moment``."""
        return self._label(f"cumulant({self.r})")

    def bind_on(self, products: Products) -> SmoothConditions:
        """Estimate φ from cross-products that several moments share."""
        return basis.smooth_conditions(products, _monomial(products, self.r), self.r, 1)


@dataclass(frozen=True)
class Stein(HigherOrder):
    """The most precise higher-order moment among smooth functions of the residual.

    With u the treatment's residual and e the structural one::

        E[e · φ(u)] = 0,  where  E φ = E φ′ = … = E φ^(order − 1) = 0

    φ combines u with a few sines and cosines of it. It minimises its variance
    plus a penalty on the means of its next derivatives, which carry the bias that
    remains. It is identified unless the noise is Gaussian (Stein's lemma), and it
    assumes that the noise's law does not depend on the controls, other than
    through `by`.

    Parameters
    ----------
    order : int
        The order of orthogonality, from 2 to 4.
    by : str, optional
        A column within whose groups φ is estimated.

    References
    ----------
    Derived for this package from the conditions of Mackey, Syrgkanis and Zadik
    (2018), arXiv 1711.00342.

    Examples
    --------
    >>> Stein().name, Stein(order=3).name
    ('stein', 'stein(3)')
    """

    order: int = 2
    by: str | None = None

    def __post_init__(self) -> None:
        self._check("order", self.order, MAX_STEIN_ORDER)

    @property
    def name(self) -> str:
        """The name in tables and in ``results.moment``."""
        return self._label("stein" if self.order == 2 else f"stein({self.order})")

    @property
    def degree(self) -> int:
        """The highest power of u that it needs."""
        return self.order - 1

    def bind_on(self, products: Products) -> SmoothConditions:
        """Estimate φ from cross-products that several moments share."""
        return basis.stein_conditions(products, self.order)


def _monomial(products: Products, r: int) -> Floats:
    """Give u^r, in units of its largest group's spread so that it cannot overflow."""
    scale = products.basis.scale * (products.count > 0)[:, None]
    largest = scale.max(axis=0)
    psi = np.zeros(products.gram.shape[:-1])
    psi[..., r] = (scale / largest) ** r * largest
    return psi
