"""Tests that a residual is Gaussian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.inference.covariance import meat
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.notes import Note, listing

STRUCTURAL = "structural"
# Above this many rows the Shapiro-Wilk p-value is not accurate.
_SHAPIRO_ROWS = 5000
# A sample that happens to lack tails has low kurtosis and a low estimate of its
# variance. A floor, as a share of independent rows' variance, keeps the tests' size.
_VARIANCE_FLOOR = 0.7


@dataclass(frozen=True)
class Shape:
    """One residual's skewness and kurtosis, and the tests of them."""

    name: str
    skewness: float
    kurtosis: float  # 3 for a Gaussian
    tests: dict[str, tuple[float, float]]  # statistic and p-value; overall test first

    @property
    def overall(self) -> tuple[str, float, float]:
        """The name, statistic and p-value of the test of both moments."""
        name = next(iter(self.tests))
        return name, *self.tests[name]


def table(shapes: Sequence[Shape]) -> pd.DataFrame:
    """Lay out every test, indexed by residual and test."""
    keys = [(shape.name, test) for shape in shapes for test in shape.tests]
    # Far quicker than MultiIndex.from_tuples, and every fit makes this table.
    coded = [pd.factorize(x, sort=True) for x in np.array(keys, object).T]
    codes, levels = zip(*coded, strict=True)
    return pd.DataFrame(
        np.array([result for shape in shapes for result in shape.tests.values()]),
        index=pd.MultiIndex(levels, codes, names=["residual", "test"]),
        columns=["statistic", "pvalue"],
    )


def from_moments(name: str, nobs: int, skewness: float, kurtosis: float) -> Shape:
    """Run the classical tests, which assume independent rows.

    scipy's versions need the rows, which streams and Dask do not have.
    """
    bera = nobs / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    tests = {"Jarque-Bera": _chi2(bera, 2)}
    if nobs >= 20:  # below that, the normal approximations fail
        z_skew, z_kurt = _skewness_z(nobs, skewness), _kurtosis_z(nobs, kurtosis)
        tests["skewness"], tests["kurtosis"] = _normal(z_skew), _normal(z_kurt)
        tests["D'Agostino"] = _chi2(z_skew**2 + z_kurt**2, 2)
    return Shape(name, float(skewness), float(kurtosis), tests)


def test_residuals(sample: Sample, params: Floats) -> tuple[Shape, ...]:
    """Test each treatment's residual, and the structural one."""
    names = (*sample.names.treatments, STRUCTURAL)

    def residual(rows: Residuals, j: int) -> Floats:
        if j < len(params):
            return rows.treatment[:, j]
        if rows.weights is None:
            return rows.error(params)
        # As WLS does: the error's variance goes with 1/weight.
        return rows.error(params) * np.sqrt(rows.weights / rows.counts)

    def means(function: Callable[[Floats, int], Floats]) -> Floats:
        def sums(rows: Residuals) -> Floats:
            counts, columns = rows.counts, range(len(names))
            return np.array([function(residual(rows, j), j) @ counts for j in columns])

        return sample.total(sums).T / sample.nobs

    def powers(x: Floats, j: int) -> Floats:
        z = (x - centre[j]) / (size[j] or 1.0)  # so that no power overflows
        square = z * z
        return np.array([square, square * z, square * square])

    centre, size = means(lambda x, _: np.array([x, np.abs(x)]))
    second, third, fourth = means(powers)
    shapes = []
    for j, name in enumerate(names):
        if not second[j] > 0:  # a perfect fit has no shape
            continue
        skewness, kurtosis = third[j] / second[j] ** 1.5, fourth[j] / second[j] ** 2

        def standardised(rows: Residuals, j: int = j) -> Floats:
            return (residual(rows, j) - centre[j]) / (size[j] * np.sqrt(second[j]))

        if not sample.covariance.independent:
            tests = _robust_tests(sample, standardised, skewness, kurtosis)
        else:
            tests = from_moments(name, sample.nobs, skewness, kurtosis).tests
            if isinstance(sample.blocks, InMemory) and sample.nobs <= _SHAPIRO_ROWS:
                rows = sample.blocks.rows
                values = np.repeat(standardised(rows), rows.counts.astype(int))
                statistic, pvalue = stats.shapiro(values)
                tests["Shapiro-Wilk"] = float(statistic), float(pvalue)
        shapes.append(Shape(name, float(skewness), float(kurtosis), tests))
    return tuple(shapes)


def _robust_tests(
    sample: Sample,
    standardised: Callable[[Residuals], Floats],
    skewness: float,
    kurtosis: float,
) -> dict[str, tuple[float, float]]:
    """Run Wald tests under the fit's covariance, after Bai and Ng (2005).

    The scores are Hermite polynomials. For a Gaussian they are uncorrelated, and
    not moved by the estimated mean and variance.
    """
    means = np.array([skewness, kurtosis - 3])

    def scores(rows: Residuals) -> Floats:
        z = standardised(rows)
        square = z * z
        hermite = np.column_stack([z * (square - 3), square * (square - 6) + 3])
        return (hermite - means) * rows.counts[:, None]

    variance = np.diag(meat(sample.blocks, scores, sample.covariance)) / sample.nobs**2
    floor = _VARIANCE_FLOOR * np.array([6, 24]) / sample.nobs
    z = means / np.sqrt(np.maximum(variance, floor))
    return {
        "joint (robust)": _chi2(z @ z, 2),
        "skewness (robust)": _normal(z[0]),
        "kurtosis (robust)": _normal(z[1]),
    }


def explain(shapes: Sequence[Shape]) -> Note:
    """Say in a sentence what the tests found of the treatments' residuals."""
    treatments = [shape for shape in shapes if shape.name != STRUCTURAL]
    rejected = [shape for shape in treatments if shape.overall[2] < 0.05]
    names = listing([shape.name for shape in rejected or treatments], 3)
    several = len(rejected or treatments) > 1
    finding = (("looks", "look"), ("is not", "are not"))[bool(rejected)][several]
    return Note(
        f"The residual{'s' * several} of {names} {finding} Gaussian (5% level)."
    )


def _chi2(statistic: float, df: int) -> tuple[float, float]:
    return float(statistic), float(special.chdtrc(df, statistic))


def _normal(z: float) -> tuple[float, float]:
    return float(z), float(2 * special.ndtr(-abs(z)))


def _skewness_z(nobs: int, skewness: float) -> float:
    """Transform to a standard normal as D'Agostino (1970) does."""
    n = float(nobs)
    y = skewness * np.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    # The excess kurtosis of y, in a form that does not cancel at large n.
    excess = 36 * (n - 7) * (n * n + 2 * n - 5)
    excess /= (n - 2) * (n + 5) * (n + 7) * (n + 9)
    w2_less_1 = excess / (np.sqrt(1 + excess / 2) + 1)
    return np.arcsinh(y * np.sqrt(w2_less_1 / 2)) / np.sqrt(np.log1p(w2_less_1) / 2)


def _kurtosis_z(nobs: int, kurtosis: float) -> float:
    """Transform to a standard normal as Anscombe and Glynn (1983) do."""
    n = float(nobs)
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    x = (kurtosis - 3 * (n - 1) / (n + 1)) / np.sqrt(variance)
    skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
    skew *= np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    a = 6 + 8 / skew * (2 / skew + np.sqrt(1 + 4 / skew**2))
    # Very light tails fall below the fitted law's support, where the sign would flip.
    shifted = max(1 + x * np.sqrt(2 / (a - 4)), 1e-6)
    return (1 - 2 / (9 * a) - np.cbrt((1 - 2 / a) / shifted)) / np.sqrt(2 / (9 * a))
