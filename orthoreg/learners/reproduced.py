"""Keep out the products of controls that would reproduce a treatment."""

from collections.abc import Sequence

import numpy as np

from orthoreg.errors import IdentificationError
from orthoreg.learners.adaptive import Fitter
from orthoreg.learners.basis_regression import BasisRegression
from orthoreg.notes import Note, listing

REPRODUCED = 1e-3  # the share of the lasso's error, under which a fit is exact


def keep_known_apart(fitter: Fitter, alone: bool) -> list[Note]:
    """Keep apart the controls that the rows show to determine a treatment.

    If a group's label is absorbed, the learner cannot multiply by it, and none need be.
    """
    task, notes = fitter.task, []
    own = np.array(task.controls)[fitter.table.basis.features.columns]
    for name, controls in task.determining().items():
        features = np.flatnonzero(np.isin(own, controls)).tolist()
        if len(features) > 1 and set(controls) <= set(task.controls):
            fitter.keep_apart(features, alone)
            notes.append(_note(controls, name))
    return notes


def keep_found_apart(
    fitter: Fitter, model: BasisRegression, name: str, left: float
) -> list[Note]:
    """Keep apart the controls by which a `model` has reproduced it, or else refuse.

    The model leaves that share of the lasso's error.
    """
    table, features = fitter.table, fitter.curved(model)
    controls = [fitter.task.controls[j] for j in table.basis.features.columns[features]]
    distinct = [len(table.sorted[j].ends) / table.z.shape[1] for j in features]
    # Measurements alone leave no groups that could be compared with each other.
    hopeless = len(features) < 2 or min(distinct) > 0.1
    already = left < REPRODUCED and table.apart >= set(features)
    if (hopeless and left < 0.1) or already:
        raise IdentificationError(
            f"{name} is a function of {listing(controls, 4) or 'the controls'}, so no "
            "rows that are alike in the controls differ in it, and a flexible learner "
            "cannot tell its effect from theirs. Remove the controls that it is "
            'computed from or, if they act linearly, use learner="lasso". If a score '
            "passes a cutoff, use orthoreg.rd."
        )
    fitter.keep_apart(features, alone=True)
    return [] if hopeless else [_note(controls, name)]


def _note(controls: Sequence[str], name: str) -> Note:
    text = (
        f"Products of {listing(controls, 4)} would reproduce {name}, so they stay out. "
        "As in a difference in differences, the estimate takes the effects of these "
        "controls to add up."
    )
    return Note(text, kind="determined_treatment")
