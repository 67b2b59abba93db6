"""The public face of the difference in differences: `did` and its model."""

import copy
from dataclasses import replace
from typing import Any

from patsy import EvalEnvironment

from orthoreg.crossfit.dataset import Dataset, MemorySource
from orthoreg.crossfit.folds import read_folds
from orthoreg.crossfit.prepare import Options
from orthoreg.errors import OrthoregError
from orthoreg.formula import as_frame
from orthoreg.learners import OLS
from orthoreg.models.base import CrossFitGMM, refuse_unknown
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.controls import clustered_if_set_per_level, repaired
from orthoreg.models.did.estimand import Staggered
from orthoreg.models.did.folds import folds_of_units, units_to_split
from orthoreg.models.did.report import CONTROLS, report
from orthoreg.models.did.results import DidResults
from orthoreg.models.first_stage import cross_fit
from orthoreg.notes import Note
from orthoreg.results import Detail, Fit


def did(
    formula: str,
    data: Any,
    *,
    panel: Any = None,
    control: str = "not_yet",
    cluster: Any = None,
    weights: Any = None,
    freq_weights: Any = None,
    subset: Any = None,
    missing: str | None = None,
    eval_env: int | EvalEnvironment = 0,
    **unknown: Any,
) -> "DidGMM":
    """Build a difference in differences, for units that adopt at different dates.

    It estimates Callaway and Sant'Anna's (2021) effect on each cohort in each period.
    The fit's own parameter is their mean over the treated units and periods.

    Parameters
    ----------
    formula : str
        Such as ``"employment ~ treat(law) + nuisance(population)"``. The treatment is 1
        from adoption on. Trends need only be parallel given the controls, which are
        taken from the period before adoption and may be left out.
    data : DataFrame
        A pandas or polars frame, or an Arrow table, with a row per unit and period. Of
        a Dask frame, the columns that the model reads are brought into memory.
    panel : (str, str)
        The unit, such as ``"store:brand"``, and the time.
    control : {"not_yet", "never"}
        Compare with the units that have not yet adopted, or with those that never do.
    cluster : str or list of two, optional
        Columns that are the same in all of a unit's rows, such as its state and its
        industry. By default, errors cluster by unit.
    weights : str, optional
        The column of the units' weights.
    freq_weights : str, optional
        The column that says how many units share each unit's whole history.
    subset, missing, eval_env
        As in `plr`.

    Returns
    -------
    DidGMM
        Its ``fit`` gives `DidResults`.

    Examples
    --------
    >>> from orthoreg.simulation.staggered import staggered_data
    >>> formula = "y ~ treat(law) + nuisance(x1, x2, x3)"
    >>> model = did(formula, staggered_data(), panel=("unit", "year"))
    >>> list(model.fit().aggregate("cohort").params.index)
    ['cohort[2003]', 'cohort[2004]', 'cohort[2005]']
    """
    refuse_unknown(unknown, did, "did")
    if panel is None:
        raise OrthoregError(
            'did needs the unit and the time: panel=("county", "year").'
        )
    if not isinstance(control, str) or control not in CONTROLS:
        raise OrthoregError(f'control must be "not_yet" or "never", not {control!r}.')
    options = {"cluster": cluster, "weights": weights, "freq_weights": freq_weights}
    options |= {"panel": panel, "subset": subset, "missing": missing}
    notes: list[Note] = []
    gathered = hasattr(data, "__dask_graph__") and hasattr(data, "columns")
    if isinstance(eval_env, int | EvalEnvironment):
        eval_env = EvalEnvironment.capture(eval_env, reference=1)
        if gathered:
            from orthoreg.models.did.gather import gather

            data = gather(formula, data, eval_env, options)
        data, notes = repaired(formula, as_frame(data), eval_env, options)
    estimand = Staggered(control, notes, gathered)
    return DidGMM.build(estimand, formula, data, eval_env, repeat_rows=False, **options)


class DidGMM(CrossFitGMM):
    """The model that `did` builds. Its folds and its scores are of units, not rows."""

    def _start(self, estimand: Any, source: Any) -> None:
        super()._start(estimand, source)
        rows = replace(source.design, notes=(*source.design.notes, *estimand.notes))
        cohorts = Cohorts.of(rows, estimand.control)
        self._source = replace(source, design=cohorts.rows)
        self._cells = Cells.of(clustered_if_set_per_level(cohorts))

    def _without_rows(self) -> Any:
        """Give a plain model, as only the fitting of rows is did's own."""
        return CrossFitGMM._from_state(**self._to_state())

    def _read(
        self, learner: Any, folds: Any, n_rep: Any, seed: Any, cov: Any, *rest: Any
    ) -> Options:
        if str(cov[0]).upper() in ("HC0", "HC1", "HAC"):
            raise OrthoregError(
                f"did does not take cov_type={cov[0]!r}: it clusters by unit, "
                'which allows for any autocorrelation. Use "cluster" or "CR3".'
            )
        options = super()._read(learner, folds, n_rep, seed, cov, *rest)
        if not options.covariance.df_correction:
            raise OrthoregError("did does not take df_correction. Use use_t=False.")
        estimand: Any = self._estimand
        if estimand.gathered:
            from orthoreg.models.did.gather import check_options

            check_options(folds, options.covariance.groups)
        return options

    def _estimate(self, options: Options, moment: Any) -> tuple[Fit, Detail, Any]:
        source, errors = self._need_source("Fitting"), options.covariance
        (data, folds), cohorts = source.read((), options), self._cells.cohorts
        asked = [str(name) for name in source.encoder.clusters]
        if errors.groups is not None:
            rows = data.blocks.reduce(lambda block: replace(block, notes=data.notes))
            cohorts = Cohorts.of(rows, cohorts.control)
            asked = [way.name for way in rows.clusters]
        # The textbook estimator takes numbers as they are written.
        cohorts = clustered_if_set_per_level(cohorts, numbers=not options.textbook)
        errors.check_ways(len(cohorts.rows.clusters))
        cohorts, folds = folds_of_units(cohorts, folds)

        estimand: Any = copy.copy(self._estimand.with_moment(moment))
        same = cohorts is self._cells.cohorts
        estimand.cells = self._cells if same else Cells.of(cohorts)
        plain = "CR2" if errors.use_correction else None
        estimand.correction = "CR3" if errors.jackknife else plain

        # Each split fits many learners, so repeats take too long to make unasked.
        units, n_rep = units_to_split(cohorts), options.n_rep or 1
        cov = "CR3" if errors.jackknife else "cluster", None, errors.use_t
        options = replace(options, folds=folds, n_rep=n_rep, cov_arguments=cov)
        if not cohorts.rows.names.controls:  # folds have no work, but must make sense
            read_folds(folds, Dataset.of(units), n_rep, 0, False)
            learners = dict.fromkeys(options.learners, OLS)
            options = replace(options, learners=learners, folds=1, n_rep=1, rivals=())
        fitted = cross_fit(estimand, MemorySource(units, source.encoder, None), options)
        return *report(estimand, *fitted, asked), DidResults
