"""Keep out the products of controls that would reproduce a treatment."""

import numpy as np

from orthoreg.errors import IdentificationError
from orthoreg.learners.adaptive import Fitter
from orthoreg.learners.basis_regression import BasisRegression
from orthoreg.notes import Note, listing

REPRODUCED = 1e-3  # the share of the lasso's error, under which a fit is exact


def keep_known_apart(fitter: Fitter, alone: bool) -> list[Note]:
    """Keep a label apart from the controls among which it picks a treatment.

    If the learner does not see the label, as when it is absorbed, nothing need be.
    """
    task, notes = fitter.task, []
    own = np.array(task.controls)[fitter.table.basis.features.owners]
    for one in task.picked():
        marks, sources = (
            np.flatnonzero(np.isin(own, x)).tolist() for x in (one.marks, one.sources)
        )
        if marks and sources:
            fitter.keep_apart(marks, alone, together=sources)
            text = (
                f"{one.treatment} follows one of {listing(one.sources, 4)} in every "
                f"row, and {listing(one.labels, 2)} says which. Their products would "
                "reproduce it and stay out, so the estimate takes those controls to "
                "act alike in all such groups."
            )
            notes.append(Note(text, kind="determined_treatment"))
    return notes


def keep_found_apart(
    fitter: Fitter, model: BasisRegression, name: str, left: float
) -> list[Note]:
    """Keep apart the controls by which a `model` has reproduced it, or else refuse.

    The model leaves that share of the lasso's error.
    """
    table, features = fitter.table, fitter.curved(model)
    controls = [fitter.task.controls[j] for j in table.basis.features.sources(features)]
    distinct = [len(table.sorted[j].ends) / table.z.shape[1] for j in features]
    # Measurements alone leave no groups that could be compared with each other.
    hopeless = len(features) < 2 or min(distinct) > 0.1
    already = left < REPRODUCED and table.barred >= set(features)
    if (hopeless and left < 0.1) or already:
        raise IdentificationError(
            f"{name} is a function of {listing(controls, 4) or 'the controls'}, so no "
            "rows that are alike in the controls differ in it, and a flexible learner "
            "cannot tell its effect from theirs. Remove the controls that it is "
            'computed from or, if they act linearly, use learner="lasso". If a score '
            "passes a cutoff, use orthoreg.rd."
        )
    fitter.keep_apart(features, alone=True)
    text = (
        f"Products of {listing(controls, 4)} would reproduce {name}, as in a "
        "difference in differences. Those products stay out, so the estimate takes the "
        "effects of these controls to add up. Their products with other controls enter "
        "only if the outcome hints at them; to have one anyway, write it out."
    )
    return [] if hopeless else [Note(text, kind="determined_treatment")]
