"""Run the engine alone on a design, for tests that look at its residuals."""

from types import SimpleNamespace

from orthoreg.crossfit.checks import variation_notes
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES, Nuisance
from orthoreg.crossfit.folds import labels_of_pairs
from orthoreg.crossfit.prepare import Options, Progress, prepare
from orthoreg.learners import read_learners


def cross_fit(design, learner="lasso", folds=5, n_rep=1, seed=0, blocked=False, **rest):
    nuisance = Nuisance.variables(design.names)
    options = Options(
        read_learners(learner, list(dict.fromkeys(nuisance.roles))),
        labels_of_pairs(folds),
        n_rep,
        seed,
        ("HAC" if blocked else None, None, None),
        bool(design.clusters),
        rest.get("n_jobs"),
        rest.get("progress"),
    )
    prepared = prepare(Dataset.of(design), options.folds, options, can_absorb=True)
    repeats = []
    for number in range(n_rep):
        fit, found = prepared.start(number, Progress(False))
        fit = fit.learn(nuisance)
        rows, fitted = fit.data.blocks.rows, fit.fitted[VARIABLES]
        repeats.append(
            SimpleNamespace(
                residuals=rows.targets - rows.columns[VARIABLES],
                labels=fit.split.layout.fold_of[rows.subfolds],
                predictor=fitted.predictor,
            )
        )
    weak = variation_notes(rows.names, found, fitted.table["rmse"].to_numpy() ** 2)
    return SimpleNamespace(
        design=rows,
        repeats=repeats,
        learners=fitted.labels,
        folds=fit.split.description,
        variance=found.variance,
        absorbed_df=prepared.absorbed_df,
        strongest=found.strongest,
        notes=(*prepared.data.notes, *found.notes, *weak),
    )
