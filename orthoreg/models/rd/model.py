"""The public face of the regression discontinuity: `rd` and its model."""

from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import MemorySource
from orthoreg.crossfit.folds import is_count, labels_of_pairs, read_folds
from orthoreg.crossfit.prepare import Options, Progress, automatic_repeats
from orthoreg.errors import OrthoregError
from orthoreg.extras import require
from orthoreg.formula import Encoder, as_frame, build_design
from orthoreg.formula.build import ModelNeeds
from orthoreg.formula.columns import check_frame, days
from orthoreg.formula.roles import parse
from orthoreg.inference.effects import Effects
from orthoreg.inference.strength import WEAK_F
from orthoreg.learners import read_learners
from orthoreg.models.base import refuse_unknown
from orthoreg.models.facts import first_stage_table
from orthoreg.models.rd.adjust import (
    adjustment,
    linear_part,
)
from orthoreg.models.rd.controls import jumping, without_running
from orthoreg.models.rd.local import KERNELS, Local
from orthoreg.models.rd.results import CutoffResults, picture
from orthoreg.models.rd.sides import Sides
from orthoreg.notes import Note, amount, listing, warn
from orthoreg.results import Fit, OrthoResultsWrapper, make_results, sections
from orthoreg.results.fit import column_of


def rd(
    formula: str,
    data: Any,
    *,
    running: str | None = None,
    cutoff: Any = 0,
    bandwidth: float | None = None,
    kernel: str = "triangular",
    degree: int = 1,
    cluster: Any = None,
    weights: Any = None,
    subset: Any = None,
    missing: str | None = None,
    eval_env: int | EvalEnvironment = 0,
    **unknown: Any,
) -> "Discontinuity":
    """Build a regression discontinuity, for a treatment that a cutoff decides.

    The effect is that of being treated, on the rows at the cutoff, whichever side is
    treated. If the cutoff only changes the chance or the amount of treatment, the
    design is fuzzy: the effect is then the outcome's jump over the treatment's. It
    needs the extra ``rd``, which installs rdrobust.

    Parameters
    ----------
    formula : str
        Such as ``"score ~ treat(aid) + nuisance(...)"``. Controls are optional. They
        must precede the treatment, and only make the estimate more precise.
    data : DataFrame
        A pandas or polars frame, or an Arrow table.
    running : str
        The column of numbers or dates that is compared with the cutoff.
    cutoff : float or date
        Where the treatment changes. Rows at it count as above it, unless they are
        treated as those below are.
    bandwidth : float, optional
        How far from the cutoff rows count; for dates, in days. By default it minimises
        the mean squared error.
    kernel : {"triangular", "epanechnikov", "uniform"}
        How the rows' weights fall with that distance.
    degree : int
        Of the polynomial on each side.
    cluster, weights, subset, missing, eval_env
        As in `plr`, with one way of clusters.

    Returns
    -------
    Discontinuity
        Its ``fit`` gives the bias-corrected estimate, and its robust error.
    """
    refuse_unknown(unknown, rd, "rd")
    require("rdrobust", "rd")
    if not isinstance(running, str):
        raise OrthoregError(
            'rd needs the column that the cutoff applies to, as in running="score".'
        )
    if not (bandwidth is None or (_is_number(bandwidth) and bandwidth > 0)):
        raise OrthoregError(f"bandwidth must be a positive number, not {bandwidth!r}.")
    if str(kernel).lower() not in KERNELS:
        raise OrthoregError(
            f"kernel must be one of {listing(KERNELS)}, not {kernel!r}."
        )
    if not is_count(degree) or not 0 <= degree <= 4:
        raise OrthoregError(f"degree must be a whole number up to 4, not {degree!r}.")
    if hasattr(data, "__dask_graph__"):
        raise OrthoregError(
            "rd is not supported for Dask frames. Filter the rows to those near the "
            "cutoff, and pass data.compute()."
        )
    env, data = EvalEnvironment.capture(eval_env, reference=1), as_frame(data)
    options = {"cluster": cluster, "weights": weights, "subset": subset}
    check_frame(data)
    if running in data.select_dtypes("timedelta"):
        raise OrthoregError(
            f"{running} holds durations. Convert it to a number of days."
        )
    needs = ModelNeeds((running,), running=running)
    rows, encoder = build_design(
        formula, data, env=env, missing=missing, model=needs, **options
    )
    _check(encoder)
    value, shown = _cutoff(cutoff, running, encoder)
    sides = Sides.of(rows, running, value, shown)
    written = {":".join(term) for term in parse(formula, (), data.columns)[0].controls}
    rows = without_running(rows, sides.x, running, written)
    source = MemorySource(rows, encoder, data.copy(deep=False))
    local = Local(bandwidth, kernel.lower(), int(degree))
    return Discontinuity(source, sides, local, running, value, shown)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(float(value)))


def _check(encoder: Encoder) -> None:
    names = encoder.names
    if len(names.treatments) > 1 or names.varying:
        raise OrthoregError(
            f"rd takes one treatment, not {listing(names.treatments)}. For effects by "
            "group, fit each group with subset=."
        )
    if names.instruments or names.absorbed or encoder.roles.offsets[1:]:
        raise OrthoregError(
            "rd takes only treat() and nuisance(). The cutoff is itself the instrument "
            "of a fuzzy design, and groups go in nuisance(), as in C(school)."
        )
    if encoder.clusters[1:]:
        raise OrthoregError("rd takes one way of clusters. Name the coarser.")


def _dates(encoder: Encoder) -> Any:
    """Give the running variable's coding, if it is of dates."""
    coding: Any = encoder.codings[encoder.roles.offsets[0][0]]
    return coding if coding.time else None


def _cutoff(cutoff: Any, running: str, encoder: Encoder) -> tuple[float, str]:
    """Give it as the rows have the running variable, and as text."""
    if (coding := _dates(encoder)) is None:
        if not _is_number(cutoff):
            raise OrthoregError(
                f"cutoff must be a number, as {running} is: {cutoff!r}."
            )
        return float(cutoff), f"{cutoff:.10g}"
    if _is_number(cutoff) or pd.isna(date := pd.to_datetime(cutoff, errors="coerce")):
        raise OrthoregError(
            f'{running} holds dates, so cutoff must be one, as in cutoff="2024-03-01".'
        )
    date = date.tz_localize(coding.zone) if date.tz is None else date
    return float(days(pd.DatetimeIndex([date]))[0]), str(cutoff)


@dataclass(frozen=True, repr=False)
class Discontinuity:
    """The model that `rd` builds."""

    _source: MemorySource
    _sides: Sides
    _local: Local
    _running: str
    _cutoff: float
    _shown: str  # the cutoff, as the caller wrote it

    def fit(
        self,
        *,
        learner: Any = "auto",
        folds: Any = 5,
        n_rep: int | None = None,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
        **unknown: Any,
    ) -> OrthoResultsWrapper:
        """Subtract a cross-fitted function of the controls, and estimate the jump.

        Parameters
        ----------
        learner, folds, seed, n_jobs, progress
            As in `OrthoGMM.fit`. ``learner="ols", folds=1`` gives rdrobust's own
            linear adjustment.
        n_rep : int, optional
            The number of splits whose functions are averaged.

        Returns
        -------
        CutoffResults
        """
        refuse_unknown(unknown, self.fit, "fit")
        rows, sides = self._source.design, self._sides
        learners = read_learners(learner, ["outcome", "treatment"])
        given = labels_of_pairs(folds), n_rep, seed, (None, None, None)
        options = Options(learners, *given, bool(rows.clusters), n_jobs, progress)
        if options.traits.classifier:
            raise OrthoregError("rd learns residuals, and so takes no classifier.")
        data, folds = self._source.read((), options)
        n_rep = n_rep or automatic_repeats(data.nobs, folds, options)
        rule, data = read_folds(folds, data, n_rep, seed, False)
        columns = rows.targets[:, : 2 if sides.step is None else 1]
        found, notes = plain = self._jump(columns)
        how, adjusted = {"Learner": "none"}, None
        if rows.names.controls:
            splits = rule.splits(data)
            how = {"Learner": options.label, "Folds": splits[0].description}
        if rows.names.controls and options.textbook:
            x = rows.control_columns(np.arange(len(rows.names.controls)))
            found, notes = self._jump(columns, covs=x)
            columns = columns - linear_part(x, columns, sides.x, self._near(found))
        elif rows.names.controls:
            reach, fuzzy = 2 * float(found.bws.iat[0, 0]), sides.step is None
            with closing(Progress(progress)) as bar:
                adjusted = adjustment(splits, options, sides.x, reach, fuzzy, bar)
            found, notes = self._jump(columns := columns - adjusted.values)
        stage = adjusted and sections.first_stage(first_stage_table(adjusted.fitted))
        local = self._near(found), self._local.degree
        drawn = picture(rows, sides, self._cutoff, columns, *local)
        fit = self._record(found, how).extended(
            *notes,
            *jumping(rows, sides.x, self._near(plain[0])),
            *self._gain(plain[0], found),
            *rows.notes,
            first_stage=stage,
            picture=drawn | {"dates": bool(_dates(self._source.encoder))},
        )
        warn(fit.notes)
        return make_results(fit, kind=CutoffResults)

    def _jump(self, columns: Floats, **options: Any) -> tuple[Any, list[Note]]:
        fuzzy = columns[:, 1] if columns.shape[1] > 1 else None
        rows, x = self._source.design, self._sides.x
        return self._local.fit(rows, x, columns[:, 0], fuzzy=fuzzy, **options)

    def _near(self, found: Any) -> Floats:
        """Give the rows' weights in the local fit."""
        weights = self._local.weights(self._sides.x / found.bws.iat[0, 0])
        return weights * self._source.design.row_weights

    def _estimate(self, found: Any, row: int = 2) -> tuple[float, float]:
        """Give an effect per unit of treatment and its error; robust by default."""
        step = self._sides.step or 1.0
        return found.coef.iat[row, 0] / step, found.se.iat[row, 0] / abs(step)

    def _gain(self, plain: Any, found: Any) -> list[Note]:
        if plain is found:
            return []
        coef, std_err = self._estimate(plain)
        text = (
            f"Without the controls, the estimate would be {amount(coef)}, with a "
            f"standard error of {amount(std_err, 3)}."
        )
        return [Note(text)]

    def _record(self, found: Any, how: dict[str, str]) -> Fit:
        rows, sides = self._source.design, self._sides
        (name,), (coef, std_err) = rows.names.treatments, self._estimate(found)
        ways = [way.name for way in rows.clusters]
        cov_type = "cluster" if ways else "neighbours"
        left = {
            "Model": "RD",
            "Estimand": f"{'fuzzy' if sides.step is None else 'sharp'} RD",
            "Running": self._running,
            "Cutoff": self._shown,
            "Learner": how["Learner"],
            "Covariance Type": cov_type,
            "Weights": rows.names.weights,
            "Clustered By": "".join(ways),
        }
        right = {
            "Rows Dropped (missing)": rows.n_missing,
            "No. Controls": len(rows.names.controls),
            "Folds": how.get("Folds"),
            "Kernel": self._local.kernel,
            "Degree": self._local.degree,
            "No. Clusters": len(rows.clusters[0].levels) if ways else None,
        }
        errors = f"clustered by {ways[0]}" if ways else "from each row's neighbours"
        errors = f"Standard errors are {errors}, and allow for the correction of bias"
        whom = "the rows at the cutoff"
        whom += " whose treatment it changes" * (sides.step is None)
        notes = [
            Note(
                f"{name} is the effect on {whom}, corrected for the local fit's bias."
            ),
            Note(f"{errors}."),
        ]
        jumps = {"before the correction of bias": self._estimate(found, 0)}
        if ties := np.count_nonzero(sides.x == 0):
            side = "above" if sides.turn > 0 else "below"
            notes.append(
                Note(f"Rows at the cutoff itself ({ties:,}) count as {side} it.")
            )
        if sides.step is None:
            step, error = sides.turn * found.tau_T.iat[2, 0], found.se_T.iat[2, 0]
            jumps[f"jump in {name}"] = step, error
            if step**2 < WEAK_F * error**2:
                text = (
                    f"{name} hardly jumps at the cutoff ({step:.2g}, with a standard "
                    f"error of {error:.2g}), so the estimate may be biased and its "
                    "interval too narrow. Check cutoff=."
                )
                notes.append(Note(text, warning=True))
        counts = {"rows": found.N, "within the bandwidth": found.N_h}
        counts["bandwidth"] = found.bws.iloc[0].to_list()
        by_side = pd.DataFrame(counts)[:: int(sides.turn)].set_axis(["below", "above"])
        table = pd.DataFrame(jumps, ["coef", "std_err"]).T
        return Fit(
            replace(rows.names, discrete=()),
            Effects(
                (name,), np.array([coef]), np.array([[std_err**2]]), np.full(1, np.inf)
            ),
            rows.nobs,
            rows.nobs - 1.0,
            "first",
            column_of(left),
            column_of(right),
            {
                "sides": sections.Section(by_side, "Side of the cutoff"),
                "jumps": sections.Section(
                    table, "Other estimates", {"std_err": "std err"}
                ),
            },
            tuple(notes),
            "Regression Discontinuity Results",
            cov_type,
            {"description": errors},
            encoder=self._source.encoder,
        )
