"""The public face of the difference in differences: `did` and its model."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment

from orthoreg._typing import Ints
from orthoreg.crossfit.checks import MIN_ROWS
from orthoreg.crossfit.dataset import Dataset, MemorySource
from orthoreg.crossfit.folds import is_count, read_folds
from orthoreg.crossfit.prepare import Options
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import as_frame
from orthoreg.learners import OLS
from orthoreg.models import fitting
from orthoreg.models.base import CrossFitGMM, refuse_unknown
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.controls import clustered_if_set_per_level, repaired
from orthoreg.models.did.estimand import CONTROLS, Staggered
from orthoreg.notes import Note
from orthoreg.results import Detail, Fit
from orthoreg.saved import record

_CLUSTERS = 5  # with fewer than the default's folds, those are of units


def did(
    formula: str,
    data: Any,
    *,
    panel: Any = None,
    control: str = "not_yet",
    cluster: Any = None,
    weights: Any = None,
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
        A pandas or polars frame, or an Arrow table, with a row per unit and period.
    panel : (str, str)
        The unit, such as ``"store:brand"``, and the time.
    control : {"not_yet", "never"}
        Compare with the units that have not yet adopted, or with those that never do.
    cluster : str, optional
        A column that is coarser than the unit. By default, errors cluster by unit.
    weights : str, optional
        The column of the units' weights.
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
    if "freq_weights" in unknown:
        raise OrthoregError("did does not take freq_weights. Use weights= for units.")
    refuse_unknown(unknown, did, "did")
    if hasattr(data, "__dask_graph__"):
        raise OrthoregError(
            "did is not supported for Dask frames, as it needs each unit's rows "
            "together. Pass the columns that it uses, as in data[columns].compute()."
        )
    if panel is None:
        raise OrthoregError(
            'did needs the unit and the time: panel=("county", "year").'
        )
    if not isinstance(control, str) or control not in CONTROLS:
        raise OrthoregError(f'control must be "not_yet" or "never", not {control!r}.')
    options = {"cluster": cluster, "weights": weights, "subset": subset}
    options |= {"panel": panel, "missing": missing}
    notes: list[Note] = []
    if isinstance(eval_env, int | EvalEnvironment):
        eval_env = EvalEnvironment.capture(eval_env, reference=1)
        data, notes = repaired(formula, as_frame(data), eval_env, options)
    return DidGMM.build(Staggered(control, notes), formula, data, eval_env, **options)


@record("did_model")
class DidGMM(CrossFitGMM):
    """The model that `did` builds. Its folds and its scores are of units, not rows."""

    def _start(self, estimand: Any, source: Any) -> None:
        super()._start(estimand, source)
        rows = replace(source.design, notes=(*source.design.notes, *estimand.notes))
        cohorts = Cohorts.of(rows, estimand.control)
        self._source = replace(source, design=cohorts.rows)
        self._cohorts = clustered_if_set_per_level(cohorts).checked()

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
        return options

    def _estimate(self, options: Options, moment: Any) -> tuple[Fit, Detail, Any]:
        source, asked = self._need_source("Fitting"), options.covariance
        (data, folds), cohorts = source.read((), options), self._cohorts
        if asked.groups is not None:
            rows = data.blocks.reduce(lambda block: replace(block, notes=data.notes))
            cohorts = Cohorts.of(rows, cohorts.control)
        # The textbook estimator takes numbers as they are written.
        textbook = is_count(folds) and folds == 1
        cohorts = clustered_if_set_per_level(cohorts, not textbook).checked()
        rows, units = cohorts.rows, cohorts.units
        if units.nobs < MIN_ROWS:
            raise DataError(
                f"There are {units.nobs} usable units, and did needs {MIN_ROWS}, as it "
                "learns the noise from how units differ. Add untreated units."
            )
        if len(units.clusters[0].levels) < _CLUSTERS:
            units = replace(units, clusters=(rows.panel[0].take(cohorts.first),))

        estimand: Any = copy.copy(self._estimand.with_moment(moment))
        estimand.cohorts, estimand.grouped = cohorts, {}
        correction = "CR3" if asked.jackknife else "CR2"
        estimand.correction = correction if asked.use_correction else None
        options = replace(
            options,
            folds=_by_unit(folds, cohorts) if isinstance(folds, np.ndarray) else folds,
            # Each split fits many learners, so repeats take too long to make unasked.
            n_rep=options.n_rep or 1,
            cov_arguments=("CR3" if asked.jackknife else "cluster", None, asked.use_t),
        )
        if not rows.names.controls:  # folds have no work to do, but must make sense
            read_folds(options.folds, Dataset.of(units), options.n_rep or 1, 0, False)
            learners = dict.fromkeys(options.learners, OLS)
            options = replace(options, learners=learners, folds=1, n_rep=1, rivals=())

        source = MemorySource(units, source.encoder, None)
        fit, detail = fitting.fit(estimand, source, options)
        folds = np.asarray(detail.folds)[rows.panel[0].codes]
        detail = replace(detail, index=rows.index, targets=rows.targets, folds=folds)
        return fit, detail, estimand.results


def _by_unit(folds: Any, cohorts: Cohorts) -> Ints:
    """Turn a fold label for each row into one for each unit."""
    labels, unit = pd.factorize(folds, sort=True)[0], cohorts.rows.panel[0].codes
    first = labels[cohorts.first]
    if (split := np.bincount(unit, labels != first[unit]) > 0).any():
        raise DataError(
            f"The folds split the rows of {cohorts.named(split)}. did holds out whole "
            "units: give all of a unit's rows the same label."
        )
    return first
