"""From a stream's state to the record that results are built from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.crossfit.checks import check_counts, misfit_notes
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design, Names
from orthoreg.errors import DataError
from orthoreg.formula import diagnose
from orthoreg.formula.coding import Levels
from orthoreg.formula.rows import dropped_notes
from orthoreg.inference import normality
from orthoreg.inference.strength import FEW_CLUSTERS
from orthoreg.learners.families import OwnLoss
from orthoreg.notes import Note, listing
from orthoreg.results import Fit, sections
from orthoreg.saved import record
from orthoreg.streaming import clusters, monitor, ridge
from orthoreg.streaming.basis import Basis
from orthoreg.streaming.batch import batch_of
from orthoreg.streaming.engine import Method, State
from orthoreg.streaming.learner import Learners
from orthoreg.streaming.stream import WARM_UP, Running, Stream

_UNDERSTATED = 1.15  # a smaller factor leaves a 95% interval covering over 91%
# Each loss's link, and what an effect is measured in.
_LINKS = {
    "logistic": ("logit", "the log odds of"),
    "poisson": ("log", "the log of expected"),
}


@record("stream_predictor")
@dataclass(frozen=True)
class StreamPredictor:
    """The nuisances as last fitted, in the data's own units."""

    controls: tuple[str, ...]
    fitted: "tuple[Basis, Floats] | Learners"
    center: Floats  # of the profile, then of each treatment
    scale: Floats

    def predict(self, design: Design) -> Floats:
        """Give the index at x = γ, then each γ."""
        pieces = np.array_split(np.arange(design.nobs), 1 + design.nobs // 8192)
        values = np.vstack([self._standard(design.take(rows)) for rows in pieces])
        return self.center + self.scale * values

    def _standard(self, design: Design) -> Floats:
        controls = batch_of(design, self.controls).controls
        if isinstance(self.fitted, Learners):
            fitted = self.fitted.predict(controls)
            return np.column_stack([fitted.profile, fitted.gamma])
        basis, coefficients = self.fitted
        if len(unseen := np.flatnonzero(basis.unseen(controls).any(axis=0))):
            raise DataError(
                f"{listing([self.controls[j] for j in unseen])} did not vary in the "
                "rows that the stream's current fit comes from, so its effect is "
                "unknown. Leave out the rows that have it."
            )
        return np.roll(ridge.combine(coefficients, basis.expand(controls)), 1, axis=0).T


def describe(method: Method, stream: Stream, running: Running) -> Fit:
    """Build the record of a stream whose rows are all in `running.state`."""
    state, names = running.state, running.encoder.names
    link, units = _LINKS.get(method.loss.name, ("identity", ""))
    loss = method.loss.name
    if isinstance(method.loss, OwnLoss):
        loss = type(method.loss.loss).__name__
    learner = "ridge on a basis"
    if method.learner is not None:
        learner = type(method.learner).__name__
    gradient = "orthogonal" if method.orthogonal else "plugin"
    left = {"Model": "OrthoSGD", "Loss": loss, "Gradient": gradient}
    right: dict[str, Any] = {
        "Rows Dropped (missing)": stream.dropped,
        "No. Controls": len(names.controls),
    }
    if not isinstance(state.nuisance, Learners):
        right["No. Features"] = len(state.nuisance.coefficients)
    right["Warm-up Rows"] = state.warm_up
    counts = dict(
        zip(
            map(str, running.encoder.clusters),
            map(len, state.cluster_scores),
            strict=True,
        )
    )
    check_counts(state.nobs, len(names.targets), counts)
    cov_type = "cluster" if counts else "HC0"
    if counts:
        right["No. Clusters"] = ", ".join(map(str, counts.values()))
    # The tests of Gaussianity take rows to be independent.
    shapes = () if counts else _shapes(method, state, names)
    notes = [
        *_method_notes(method, state),
        *_data_notes(stream, running),
        *_drift_notes(state, names, running.controls),
        *_dependence_notes(stream, state, names, counts),
        *_support_notes(state, names),
        *running.notes,
        *_covariance_notes(state, names, counts),
    ]
    first_stage = _first_stage(method, state, names, learner)
    # The default's noise costs R² and no bias, and other losses fit weighted means.
    if method.learner is not None and method.loss.name == "squared":
        units_seen = min(counts.values(), default=state.nobs)
        notes += misfit_notes(first_stage.r2.to_dict(), units_seen)
    if state.nobs < WARM_UP:
        notes.append(Note("With so few rows, a stream's intervals tend to be narrow."))
    if units:
        notes.append(Note(f"Effects are on {units} {names.outcome}."))
    columns = pd.MultiIndex.from_product([["coef", "std_err"], names.treatments])
    trace = state.traced()
    rows_seen = pd.Index(trace[:, 0].astype(int), name="rows")
    return Fit(
        names=names,
        params=state.params,
        cov=state.cov,
        nobs=state.nobs,
        df_resid=float(state.nobs - len(names.treatments)),
        moment="first",
        left=(*left.items(), ("Covariance Type", cov_type)),
        right=tuple((label, str(value)) for label, value in right.items()),
        sections={
            "first_stage": sections.first_stage(first_stage),
            "gaussianity": sections.gaussianity(shapes),
            "trace": sections.Section(
                pd.DataFrame(trace[:, 1:], rows_seen, columns, copy=True)
            ),
        },
        notes=tuple(notes),
        title="Orthogonal SGD Results",
        cov_type=cov_type,
        use_t=bool(counts),
        df_inference=min(counts.values()) - 1.0 if counts else None,
        encoder=running.encoder,
        # A loss of one's own has a link that results do not know.
        predictors={}
        if isinstance(method.loss, OwnLoss)
        else {VARIABLES: _predictor(running)},
        link=link,
    )


def _predictor(running: Running) -> StreamPredictor:
    state, nuisance = running.state, running.state.nuisance
    scale = np.r_[1.0, state.scale]
    if isinstance(nuisance, Learners):
        return StreamPredictor(
            running.controls, nuisance, np.r_[0.0, state.center], scale
        )
    fitted = nuisance.basis, nuisance.coefficients
    center = np.r_[nuisance.offset, state.center]
    return StreamPredictor(running.controls, fitted, center, scale)


def _shapes(method: Method, state: State, names: Names) -> tuple[normality.Shape, ...]:
    # No one expects Gaussian residuals of counts or of yes/no outcomes.
    labels = names.treatments + (normality.STRUCTURAL,) * (
        method.loss.name == "squared"
    )
    shapes = []
    for label, sums in zip(labels, state.totals.powers.T, strict=False):
        variance, skewness, kurtosis = monitor.shape(sums)
        if variance > 0:
            shapes.append(normality.from_moments(label, state.nobs, skewness, kurtosis))
    return tuple(shapes)


def _unexplained(state: State) -> Floats:
    """Give 1 − R² of each treatment on the controls, net of its modifiers."""
    weight, total, squares = state.totals.spread
    return (
        np.diag(state.totals.hessian)
        / (squares - total**2 / weight)
        / state.variance_share
    )


def _first_stage(
    method: Method, state: State, names: Names, learner: str
) -> pd.DataFrame:
    powers, k = state.totals.powers, len(names.treatments)
    # γ is a weighted mean, so the treatments' residuals need centring.
    spread = [monitor.shape(sums)[0] for sums in powers.T[:k]] * state.scale**2
    error = np.r_[powers[2, -1] / powers[0, -1], spread]
    variance = state.columns.squares[: 1 + k] / state.nobs
    columns = {"learner": learner, "r2": 1 - error / variance, "rmse": np.sqrt(error)}
    frame = pd.DataFrame(columns, index=list(names.targets))
    return frame.iloc[1:] if method.loss.name == "own" else frame


def _method_notes(method: Method, state: State) -> list[Note]:
    notes = []
    if not method.orthogonal:
        text = (
            'With gradient="plugin", errors in the nuisance pass straight into the '
            "estimate, and the interval leaves them out. Use it for comparison only."
        )
        notes.append(Note(text, warning=True))
    elif method.learner is not None:
        name = type(method.learner).__name__
        text = (
            f"The interval holds only if {name} learns the controls' effects well in "
            "one pass. Compare with the default learner."
        )
        if state.learner_gap > 2:
            text = (
                f"On the warm-up rows, {name} moves the estimate "
                f"{state.learner_gap:.1f} standard errors from the default's. {text}"
            )
        notes.append(Note(text, warning=state.learner_gap > 2))
    return notes


def _covariance_notes(state: State, names: Names, counts: dict[str, int]) -> list[Note]:
    """Say what the errors allow for, and warn of few clusters."""
    if not counts:
        text = "Standard errors are robust to heteroskedasticity, for independent rows."
        return [Note(text)]
    fewest = min(counts.values())
    notes = [
        Note(
            f"Standard errors are clustered by {' and '.join(counts)}, with t on "
            f"{fewest - 1:,} degrees of freedom."
        )
    ]
    effective = min(way.effective().min() for way in state.totals.by_cluster)
    if fewest < FEW_CLUSTERS or effective < FEW_CLUSTERS / 3:
        text = (
            f"There are {fewest:,} clusters, which count as {effective:.0f} of "
            f"equal size. With fewer than about {FEW_CLUSTERS}, clustered intervals "
            "are often too narrow."
        )
        notes.append(Note(text, warning=True))
    return notes


def _dependence_notes(
    stream: Stream, state: State, names: Names, counts: dict[str, int]
) -> list[Note]:
    """Warn of scores that are alike along the stream: shared shocks, or drift."""
    texts = [_dependence(stream, state, names, counts)]
    if moved := _moved(state.scores.shifts, names.treatments):
        texts.append(
            f"The effect of {listing(moved, 3)} drifts along the stream, and the "
            "estimate is an average of it. See results.plot_convergence()."
        )
    return [Note(" ".join(texts).strip(), warning=True)] if any(texts) else []


def _dependence(
    stream: Stream, state: State, names: Names, counts: dict[str, int]
) -> str:
    """Describe dependence between neighbouring rows that the errors leave out."""
    tested = [
        sums for sums in (state.totals.neighbours, stream.neighbours) if np.ndim(sums)
    ]
    if not tested:
        return ""
    missed = np.max([clusters.missed_variance(sums) for sums in tested], axis=0)
    with np.errstate(all="ignore"):  # a perfect fit has no variance
        factor = np.sqrt(1 + missed * np.diag(state.totals.meat) / np.diag(state.meat))
    if not (found := np.array(names.treatments)[factor > _UNDERSTATED].tolist()):
        return ""
    which, remedy = "", 'Name the column that groups them, as in cluster="week".'
    if counts:
        which = f" in different clusters of {listing(list(counts))}"
        remedy = 'Use larger clusters, or two ways, as in cluster=["store", "week"].'
    return (
        f"Neighbouring rows{which} are dependent, so the standard error of "
        f"{listing(found, 3)} is too small, by a factor of about "
        f"{np.nanmax(factor):.1f} or more. {remedy}"
    )


def _drift_notes(state: State, names: Names, controls: tuple[str, ...]) -> list[Note]:
    if not (moved := _moved(state.columns.shifts, names.targets + controls)):
        return []
    text = (
        f"The stream drifts: the mean of {listing(moved, 3)} changes along it, by "
        "far more than chance. The interval assumes rows in random order, and may "
        "be too narrow or off centre. If the rows are sorted, shuffle them, as "
        "fit(frame) does; if they change with time, make sure that time is a control."
    )
    return [Note(text, warning=True)]


def _moved(shifts: Floats, labels: tuple[str, ...]) -> list[str]:
    order = np.argsort(-shifts, kind="stable")
    return [labels[j] for j in order if shifts[j] > monitor.DRIFT_Z]


def _support_notes(state: State, names: Names) -> list[Note]:
    """Warn of little residual variation, few influential rows, and outliers."""
    totals, texts = state.totals, []
    effective = np.diag(totals.meat) ** 2 / np.maximum(
        totals.score_fourth_moment, 1e-300
    )
    largest = totals.leverage / np.diag(totals.hessian)
    for name, left, rows, share in zip(
        names.treatments, _unexplained(state), effective, largest, strict=True
    ):
        if left < 1e-3:
            texts.append(
                f"The treatment {name} has almost no variation left: the controls "
                f"explain all but {left:.1e} of its variance. The estimate and its "
                "interval are unreliable; look for a control that restates it."
            )
        elif 0 < rows < 8 or share > 0.25:
            texts.append(
                f"The estimate for {name} rests on a handful of rows, so its interval "
                "is unreliable. Look for outliers, or wait for more events."
            )
    outlying = state.extremes.outlying(state.columns.squares[: len(names.targets)])
    texts += [
        f"{names.targets[j]} has the value {state.extremes.furthest[j]:g}, far beyond "
        "its others, which can distort the estimate and its interval. If it is a typo "
        "or marks a missing value, remove it and fit again."
        for j in np.flatnonzero(outlying)
    ]
    if totals.weight < 0.5 * state.nobs:
        texts.append(
            "The controls have too many columns for these rows: they count as only "
            f"{totals.weight:,.0f} of {state.nobs:,}, and the interval is unreliable."
        )
    return [Note(text, warning=True) for text in texts]


def _data_notes(stream: Stream, running: Running) -> list[Note]:
    notes = []
    for name, coding in running.encoder.codings.items():
        if isinstance(coding, Levels):
            notes += diagnose.label_notes(name, coding.levels)
    for name, count in running.clipped.items():
        if count > 0.02 * stream.nobs:  # in random order, a few in ten thousand are
            text = (
                f"{count / stream.nobs:.0%} of the rows lie beyond the boundary that "
                f"{name} took from the warm-up, and were moved onto it, which may bias "
                "the estimate. Give it lower_bound= and upper_bound=, or use the plain "
                "column, and fit again."
            )
            notes.append(Note(text, warning=True))
    return notes + dropped_notes(stream.nobs, stream.left_out)
