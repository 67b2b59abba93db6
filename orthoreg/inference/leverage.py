"""What clusters' leverages do to a sandwich: its bias and its degrees of freedom.

A unit is a cluster, a period, or a row where rows are independent. Were all errors
independent and equally noisy, unit g would have the share s_g of an effect's variance.
The fit would shrink its residual by the leverage h_g, so the sandwich would have the
mean Σ s_g (1 − h_g) of the truth. Bell and McCaffrey (2002) undo that shrinkage, which
is CR2, and match the result's first two moments with a χ².
"""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from scipy import special

from orthoreg._typing import Bools, Floats

ALONE = 0.95  # the leverage from which one unit decides an effect by itself
# The power of 1 − h that each kind of error divides a unit's score by.
_POWERS = {"CR2": 0.5, "CR3": 1.0}


def inflation(leverage: Floats, kind: str | None) -> Floats:
    """Give what each unit's score is multiplied by in "CR2" or "CR3"; else one."""
    return (1 - np.minimum(leverage, ALONE)) ** -_POWERS.get(kind or "", 0.0)


def leave_one_out(influence: Floats, leverage: Floats) -> Floats:
    """Give (I − H_g)⁻¹ ψ_g for each unit, from ψ of shape (G, k) and H of (G, k, k).

    A direction that one unit alone identifies gets zero; see `Concentration.alone`.
    """
    left, values, right = np.linalg.svd(np.eye(influence.shape[1]) - leverage)
    values[values < 1e-9] = np.inf
    along = np.einsum("gji,gj->gi", left, influence) / values
    return np.einsum("gij,gi->gj", right, along)


@dataclass(frozen=True)
class Concentration:
    """Sums over units that say how few of them each effect rests on.

    They add across blocks of units. An effect may be a sum of regressions on separate
    rows, such as the means of two arms; those are its parts.
    """

    diagonal: Floats  # (k,), what the units' own squares add to the sandwich's noise
    cross: Floats  # (k, parts, parts), what the fit ties together
    shrinkage: Floats  # (k,), Σ s h, by which the plain sandwich falls short
    excess: Floats  # (k,), Σ s h / (1 − h), by which CR3 is too large
    deciding: Floats  # (k,), the number of units that decide some part alone

    @classmethod
    def of(
        cls, shares: Floats, leverages: Floats, counts: Floats | None = None
    ) -> "Concentration":
        """Sum some units, of which each may stand for `counts` alike ones.

        The arrays have the shape (parts, units, effects). Over all units, `leverages`
        add up to one in each part, and `shares` add up to one over all the parts.
        """
        counts = np.ones(shares.shape[1]) if counts is None else counts
        add = partial(reduce, np.add)  # over so few parts, far faster than sum(axis=0)
        own, tied = add(shares), shares * leverages
        lost, excess = add(tied.copy("K")), add(tied * inflation(leverages, "CR3"))
        tied /= np.maximum(1 - lost / np.maximum(own, 1e-300), 1 - ALONE)
        root = np.sqrt(tied * counts[:, None]).transpose(2, 0, 1)
        return cls(
            counts @ (own**2 - add(tied) ** 2),
            root @ root.transpose(0, 2, 1),
            counts @ lost,
            counts @ excess,
            counts @ (reduce(np.maximum, leverages) > ALONE),
        )

    def __add__(self, other: "Concentration") -> "Concentration":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Concentration(*(a + b for a, b in pairs))

    @property
    def alone(self) -> Bools:
        """The effects that one unit decides, whose variance cannot be estimated."""
        return self.deciding > 0

    def df(self, correction: float | None = None) -> Floats:
        """Give Bell and McCaffrey's degrees of freedom for each effect.

        They are for CR2 and CR3. For the plain sandwich times `correction`, they are
        lowered until its 95% interval is on average as wide as CR3's. CR2's width
        is too little where rows are correlated, or the nuisances come from few units.
        """
        noise = self.diagonal + (self.cross**2).sum(axis=(1, 2))
        df = np.maximum(1 / np.maximum(noise, 1e-300), 1.0)
        if correction is None:
            return df
        share = correction * (1 - self.shrinkage) / (1 + self.excess)  # of CR3's mean
        share = np.clip(share, 1 - ALONE, 1.0)
        lowered = special.stdtridf(0.975, special.stdtrit(df, 0.975) / np.sqrt(share))
        return np.where(share < 1 - 1e-9, np.fmin(lowered, df), df)


def coverage(df_used: Floats | float, df: Floats) -> Floats:
    """Give what a 95% interval on `df_used` covers, if t has only `df`."""
    return 2 * special.stdtr(df, special.stdtrit(np.minimum(df_used, 1e9), 0.975)) - 1


def needs_t(df: Floats) -> bool:
    """Tell whether z's 95% interval would cover a point less than t's on these `df`."""
    return bool((coverage(np.inf, df) < 0.94).any())


def describe_df(df: Floats) -> str:
    """Say what t distributions the effects have, for the summary's note."""
    ends = (
        f"{x:.{1 if x < 10 else 0}f}".removesuffix(".0") for x in (min(df), max(df))
    )
    return f"with t on {' to '.join(dict.fromkeys(ends))} degrees of freedom"
