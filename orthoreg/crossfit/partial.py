"""Learn a nuisance on some of the rows, where more would add only time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from orthoreg._typing import Bools
from orthoreg.blocks import RUN
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.design import Design


def learn_on(
    fit: CrossFit, nuisance: Nuisance, chosen: Callable[[Design], Bools]
) -> CrossFit:
    """Train on the `chosen` rows. Every row is still predicted by its own fold."""
    some = fit.with_data(fit.data.where(chosen)).learn(nuisance)
    found, fold_of = some.fitted[nuisance.key], fit.split.layout.fold_of

    def predicted(block: Design) -> Design:
        values = np.empty((block.nobs, len(nuisance.names)), order="F")
        for start in range(0, block.nobs, RUN):
            run = block.take(slice(start, start + RUN))
            folds = fold_of[run.subfolds]
            for fold in np.unique(folds).tolist():
                at = np.flatnonzero(folds == fold)
                values[start + at] = found.predictor.predict(run.take(at), fold=fold)
        return block.with_columns(**{nuisance.key: values})

    data = replace(fit.data, blocks=fit.data.blocks.map(predicted).keep())
    fitted = {**fit.fitted, nuisance.key: replace(found, refit=None)}
    return replace(fit.with_data(data), fitted=fitted)
