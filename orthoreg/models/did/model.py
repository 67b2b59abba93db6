"""The public face of the difference in differences: `did` and its model."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from patsy import EvalEnvironment

from orthoreg.crossfit.dataset import Dataset, MemorySource
from orthoreg.crossfit.folds import is_count, read_folds
from orthoreg.crossfit.prepare import Options
from orthoreg.errors import OrthoregError
from orthoreg.formula import as_frame
from orthoreg.learners import OLS
from orthoreg.models.base import CrossFitGMM, refuse_unknown
from orthoreg.models.did.accounting import unusable
from orthoreg.models.did.cohorts import Cohorts, Rules
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.controls import clustered_if_set_per_level, repaired
from orthoreg.models.did.counts import check_counts, relative
from orthoreg.models.did.estimand import Staggered
from orthoreg.models.did.folds import folds_of_units, units_to_split
from orthoreg.models.did.report import CONTROLS, report
from orthoreg.models.did.results import DidResults
from orthoreg.models.did.survey import as_panel, people
from orthoreg.models.first_stage import cross_fit
from orthoreg.notes import Note, listing
from orthoreg.results import Detail, Fit


def did(
    formula: str,
    data: Any,
    *,
    panel: Any = None,
    control: str = "not_yet",
    anticipation: int = 0,
    family: Any = None,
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
        A pandas or polars frame, or an Arrow table, with a row per unit and period; or
        with many, as repeated cross sections. Of a Dask frame, the columns that the
        model reads are brought into memory.
    panel : (str, str)
        The unit, such as ``"store:brand"``, and the time.
    control : {"not_yet", "never"}
        Compare with the units that have not yet adopted, or with those that never do.
    anticipation : int
        The periods before adoption in which units may already react. Changes are taken
        from before those, and they count neither in the effect nor as pre-trends.
    family : {"poisson"}, optional
        For counts, zeros included, whose trends are parallel in proportion. Each effect
        is then the log of the treated units' total over its counterfactual.
    cluster : str or list of two, optional
        Columns that are the same in all of a unit's rows, such as its state and its
        industry. By default, errors cluster by unit.
    weights : str, optional
        The column of the units' weights or, in cross sections, of the people's.
    freq_weights : str, optional
        The column that says how many units share each unit's whole history or, in
        cross sections, how many people each row stands for.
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
    if not is_count(anticipation) or anticipation < 0:
        raise OrthoregError(
            f"anticipation must be a count of periods from 0, not {anticipation!r}."
        )
    rules = Rules(control, int(anticipation), _is_poisson(family))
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
    estimand = Staggered(rules, notes, gathered, subset)
    return DidGMM.build(estimand, formula, data, eval_env, repeat_rows=False, **options)


def _is_poisson(family: Any) -> bool:
    name = family if isinstance(family, str | None) else type(family).__name__
    link = type(getattr(family, "link", None)).__name__.lower()
    name = (name or "gaussian").lower()
    if link not in {
        "gaussian": ("identity", "nonetype"),
        "poisson": ("log", "nonetype"),
    }.get(name, ()):
        raise OrthoregError(
            f'did takes family="poisson" or none, not {family!r}. For a yes/no '
            "outcome, those give a difference in risk and the log of a risk ratio."
        )
    return name == "poisson"


class DidGMM(CrossFitGMM):
    """The model that `did` builds. Its folds and its scores are of units, not rows."""

    def _start(self, estimand: Any, source: Any) -> None:
        super()._start(estimand, source)
        rows = replace(source.design, notes=(*source.design.notes, *estimand.notes))
        if estimand.rules.poisson:
            check_counts(rows)
        panel = as_panel(rows)
        lost = unusable(source, estimand.subset, panel is not rows)
        cohorts = Cohorts.of(panel, estimand.rules, lost)
        self._cells = Cells.of(clustered_if_set_per_level(cohorts))
        self._people, kept = None, cohorts.rows
        if panel is not rows:
            kept = people(replace(rows, notes=cohorts.rows.notes), panel, cohorts)
            self._people = people(rows, panel, self._cells.cohorts)
            own = np.setdiff1d(rows.names.controls, panel.names.controls).tolist()
            if estimand.rules.poisson and own:
                raise OrthoregError(
                    'In repeated cross sections, family="poisson" takes only controls '
                    f"that a unit's people share, and not {listing(own, 4)}. Leave out "
                    "those, or family=."
                )
        self._source = replace(source, design=kept)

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
            rows = replace(as_panel(rows), notes=rows.notes)
            lost = [x for x in cohorts.left_out if x.reason]
            cohorts = Cohorts.of(rows, cohorts.rules, lost)
            asked = [way.name for way in rows.clusters]
        # The textbook estimator takes numbers as they are written.
        cohorts = clustered_if_set_per_level(cohorts, numbers=not options.textbook)
        errors.check_ways(len(cohorts.rows.clusters))
        given = data.blocks.gather()
        cohorts, folds = folds_of_units(cohorts, folds, given.panel[0].codes)
        cohorts = relative(cohorts) if cohorts.rules.poisson else cohorts

        estimand: Any = copy.copy(self._estimand.with_moment(moment))
        same = cohorts is self._cells.cohorts
        estimand.cells = self._cells if same else Cells.of(cohorts)
        estimand.people, estimand.textbook = self._people, options.textbook
        if cohorts.rules.poisson:  # a survey's means are then taken as a panel
            estimand.people = None
        plain = "CR2" if errors.use_correction else None
        estimand.correction = "CR3" if errors.jackknife else plain

        # Each split fits many learners, so repeats take too long to make unasked.
        units, n_rep = units_to_split(cohorts), options.n_rep or 1
        cov = "CR3" if errors.jackknife else "cluster", None, errors.use_t
        options = replace(options, folds=folds, n_rep=n_rep, cov_arguments=cov)
        # Without controls the folds have no work, but must make sense.
        if not (estimand.people or cohorts.rows).names.controls:
            read_folds(folds, Dataset.of(units), n_rep, 0, False)
            learners = dict.fromkeys(options.learners, OLS)
            options = replace(options, learners=learners, folds=1, n_rep=1, rivals=())
        fitted = cross_fit(estimand, MemorySource(units, source.encoder, None), options)
        return *report(estimand, *fitted, asked, given), DidResults
