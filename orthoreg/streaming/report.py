"""From a stream's state to the record that results are built from."""

from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.crossfit.checks import check_counts, misfit_notes
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Names
from orthoreg.formula import Encoder, diagnose
from orthoreg.formula.coding import Levels
from orthoreg.formula.rows import dropped_notes
from orthoreg.inference import normality
from orthoreg.inference.covariance import combination_cov
from orthoreg.inference.effects import Effects
from orthoreg.inference.leverage import describe_df
from orthoreg.notes import Note, listing
from orthoreg.results import Fit, sections
from orthoreg.results.fit import column_of
from orthoreg.streaming import monitor, variance
from orthoreg.streaming.engine import Method, traced
from orthoreg.streaming.learner import Learners
from orthoreg.streaming.losses import OwnLoss
from orthoreg.streaming.predictor import predictor_of
from orthoreg.streaming.state import State
from orthoreg.streaming.stream import WARM_UP, Running, Stream

_UNDERSTATED = 1.15  # a smaller factor leaves a 95% interval covering over 91%
# Each loss's link, and what an effect is measured in.
_LINKS = {
    "logistic": ("logit", "the log odds of"),
    "poisson": ("log", "the log of expected"),
}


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
    left["Learner"] = learner
    right: dict[str, Any] = {
        "Rows Dropped (missing)": stream.dropped.missing,
        "No. Controls": len(names.controls),
    }
    if not isinstance(state.nuisance, Learners):
        right["No. Features"] = len(state.nuisance.coefficients)
    if names.weights is not None:
        left["Weights"] = names.weights
    right["Warm-up Rows"] = state.warm_up
    ways = map(str, running.encoder.clusters)
    counts = dict(zip(ways, state.totals.n_clusters, strict=True))
    check_counts(state.nobs, len(names.targets), counts)
    effects = variance.effects_of(state, names.treatments, method.errors)
    cov_type = "CR3" if method.errors.jackknife else method.errors.kind
    if counts:
        left["Clustered By"] = ", ".join(counts)
        right["No. Clusters"] = ", ".join(map(str, counts.values()))
    # The tests of Gaussianity take rows to be independent.
    shapes = () if counts else _shapes(method, state, names)
    notes = [
        *_method_notes(method, state),
        *_data_notes(stream, running),
        *_drift_notes(state, names, running.controls),
        *_dependence_notes(stream, state, effects, counts),
        *_support_notes(state, names),
        *running.notes,
        *_covariance_notes(effects, cov_type, counts),
    ]
    first_stage = _first_stage(method, state, running.encoder, learner)
    # The default's noise costs R² and no bias, and other losses fit weighted means.
    if method.learner is not None and method.loss.name == "squared":
        units_seen = min(counts.values(), default=state.nobs)
        notes += misfit_notes(first_stage.r2.to_dict(), units_seen)
    if state.nobs < WARM_UP:
        notes.append(Note("With so few rows, a stream's intervals tend to be narrow."))
    if units:
        notes.append(Note(f"Effects are on {units} {names.outcome}."))
    columns = pd.MultiIndex.from_product([["coef", "std_err"], names.treatments])
    trace = traced(method, state)
    rows_seen = pd.Index(trace[:, 0].astype(int), name="rows")
    return Fit(
        names=names,
        estimates=effects,
        nobs=state.nobs,
        df_resid=float(state.nobs - len(names.treatments)),
        moment="first",
        left=column_of(left | {"Covariance Type": cov_type}),
        right=column_of(right),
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
        use_t=bool(np.isfinite(effects.df).all()),
        encoder=running.encoder,
        # A loss of one's own has a link that results do not know.
        predictors={}
        if isinstance(method.loss, OwnLoss)
        else {VARIABLES: predictor_of(running.controls, state)},
        link=link,
    )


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
    method: Method, state: State, encoder: Encoder, learner: str
) -> pd.DataFrame:
    names, powers, k = encoder.names, state.totals.powers, len(state.theta)
    # γ is a weighted mean, so the treatments' residuals need centring.
    spread = [monitor.shape(sums)[0] for sums in powers.T[:k]] * state.scale**2
    error = np.r_[powers[2, -1] / powers[0, -1], spread]
    variance = state.columns.squares[: 1 + k] / state.nobs
    # Those variances know neither weights nor offsets.
    variance[: 1 + k if names.weights else len(encoder.roles.offsets[:1])] = np.nan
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


def _covariance_notes(
    effects: Effects, cov_type: str, counts: dict[str, int]
) -> list[Note]:
    """Say what the errors allow for, and warn of those that cannot be estimated."""
    text = "Standard errors are robust to heteroskedasticity, for independent rows"
    if counts:
        how = " (CR3 jackknife)" if cov_type == "CR3" else ""
        text = f"Standard errors are clustered by {' and '.join(counts)}{how}"
    if np.isfinite(effects.df).all():
        text += f", {describe_df(effects.df)}"
    notes = [Note(f"{text}.")]
    if alone := np.array(effects.names)[np.isnan(effects.std_err)].tolist():
        text = (
            f"The effect of {listing(alone, 3)} rests on a single "
            f"{'cluster' if counts else 'row'}, so its standard error cannot be "
            "estimated and is NaN. Look for an outlier, or wait for more rows."
        )
        notes.append(Note(text, warning=True))
    return notes


def _dependence_notes(
    stream: Stream, state: State, effects: Effects, counts: dict[str, int]
) -> list[Note]:
    """Warn of scores that are alike along the stream: shared shocks, or drift."""
    texts = [_dependence(stream, state, effects, counts)]
    if moved := _moved(state.scores.shifts, effects.names):
        texts.append(
            f"The effect of {listing(moved, 3)} drifts along the stream, and the "
            "estimate is an average of it. See results.plot_convergence()."
        )
    return [Note(" ".join(texts).strip(), warning=True)] if any(texts) else []


def _dependence(
    stream: Stream, state: State, effects: Effects, counts: dict[str, int]
) -> str:
    """Describe dependence between neighbouring rows that the errors leave out."""
    totals = state.totals
    tested = [sums for sums in (totals.neighbours, stream.neighbours) if np.ndim(sums)]
    if not tested:
        return ""
    missed = np.max([monitor.missed_variance(sums) for sums in tested], axis=0)
    slope = totals.hessian * state.scale
    allowed_for = np.diag(combination_cov(slope, effects.cov))
    with np.errstate(all="ignore"):  # a perfect fit has no variance
        factor = np.sqrt(1 + missed * np.diag(totals.meat) / allowed_for)
    if not (found := np.array(effects.names)[factor > _UNDERSTATED].tolist()):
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
    """Warn of little residual variation, of outliers, and of too many controls."""
    totals = state.totals
    texts = [
        f"The treatment {name} has almost no variation left: the controls explain all "
        f"but {left:.1e} of its variance. The estimate and its interval are "
        "unreliable; look for a control that restates it."
        for name, left in zip(names.treatments, _unexplained(state), strict=True)
        if left < 1e-3
    ]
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
    return notes + dropped_notes(stream.nobs, stream.dropped)
