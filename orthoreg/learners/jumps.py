"""Put grids of steps, or a jump along a curve, in the place of the terms found."""

from itertools import product

import numpy as np

from orthoreg._typing import Floats
from orthoreg.learners.basis import ABOVE, LINE
from orthoreg.learners.borders import best_border
from orthoreg.learners.edges import PER_CUT, best_grid
from orthoreg.learners.terms import TermFit

_SETS = 20  # of features, that are tried in a round


class JumpFit(TermFit):
    """The part of a search that looks for sharp edges."""

    def _add_grids(self, tried: dict[tuple[int, ...], int]) -> None:
        """Add a grid of steps wherever it beats the terms in the same features.

        Features are `tried` again after a near miss, or if their terms have doubled.
        """
        ridge, table = self.ridge, self.table
        features = [{atom[0] for atom in term} for term in self.terms]
        sets = (tuple(sorted({atom[0] for atom in term})) for term in self.strong())
        count = len(self.terms)
        for some in list(dict.fromkeys(sets))[:_SETS]:
            own = [i for i, x in enumerate(features) if x and x.issubset(some)]
            stepped = all(table.basis.splines[j] is None for j in some)
            if stepped or len(some) > 3 or len(own) <= 2 * tried.get(some, 0):
                continue
            left = ridge.residual / ridge.curvature
            # Or else a grid in a cluster's own control would follow its shocks.
            weights = ridge.curvature / (ridge.noise * self.shared(some))
            # A grid is of the features as they are, so fixed effects are put back.
            terms = ridge.values[own]
            if self.within is not None:
                terms = table.at([self.terms[i] for i in own])
            values = left + ridge.coef[own] @ terms
            grid = best_grid([table.sorted[j] for j in some], values, weights)
            cuts = {a[::2] for i in own for a in self.terms[i] if a[1] < LINE}
            loss = weights @ left**2 + ridge.cost[own].sum() + PER_CUT * len(cuts)
            near_miss = 0 < grid.loss - loss < 3 * PER_CUT and not cuts
            tried[some] = 0 if near_miss else len(own)
            if self._add_border(some, values, weights, min(loss, grid.loss)):
                break  # the other sets' terms may only have been its staircase
            if grid.loss < loss:
                sides = [
                    [(), *(((j, ABOVE, float(cut)),) for cut in each)]
                    for j, each in zip(some, grid.cuts, strict=True)
                ]
                new = [sum(atoms, ()) for atoms in product(*sides)]
                new = [x for x in new if x not in self.terms and x and table.allows(x)]
                self._add(new, ridge.next_group + np.arange(len(new)))
        if len(self.terms) > count:
            self._fit()
            self._move_cuts()

    def _add_border(
        self, some: tuple[int, ...], values: Floats, weights: Floats, rival: float
    ) -> bool:
        """Add a jump along a curve in `some` features, if it beats a `rival`'s χ²."""
        table, j = self.table, len(self.table.z)
        smooth = all(i < self.n_columns and table.basis.splines[i] for i in some)
        if len(some) < 2 or not smooth or not table.apart.isdisjoint(some):
            return False
        if found := best_border(table.z, some, values, weights, rival):
            self.table = table.with_sum(found.monomials, found.coef)
            self._add([((j, ABOVE, found.cut),)], self.ridge.next_group)
        return found is not None
