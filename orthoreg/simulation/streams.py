"""Studies of streams: ``python -m orthoreg.simulation.streams theorems|coverage``."""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregWarning
from orthoreg.extras import require
from orthoreg.model import OrthoGMM
from orthoreg.streaming import OrthoSGD, osgd, sgd
from orthoreg.streaming.losses import LOSSES
from orthoreg.streaming.selection import choose_basis
from orthoreg.streaming.stream import WARM_UP


@dataclass(frozen=True)
class Case:
    """A stream whose index is θ′x + confounding·h(w) + level; x is 0.6h plus noise."""

    loss: str = "squared"
    theta: tuple[float, ...] = (0.5,)
    confounding: float = 1.0
    level: float = 0.0
    controls: int = 5
    shape: str = "smooth"  # of h; or "wiggly", "jumpy"
    binary: bool = False  # the first treatment
    uneven: bool = False  # heteroskedastic noise, or overdispersed counts
    skewed: bool = False  # the controls are seen as exp(w)
    stores: int = 0  # levels of a categorical confounder


CASES = {
    "squared": Case(),
    "logistic": Case("logistic", confounding=0.5),
    "poisson": Case("poisson", confounding=0.3),
    "heteroskedastic": Case(uneven=True),
    "two-treatments": Case(theta=(0.5, -1.0), binary=True),
    "wiggly": Case(controls=10, shape="wiggly"),
    "skewed-controls": Case(skewed=True),
    "200-controls": Case(controls=200),
    "150-stores": Case(stores=150),
    "jumpy": Case(shape="jumpy"),
    "logistic-rare": Case("logistic", confounding=0.5, level=-5.0),
    "logistic-binary": Case("logistic", confounding=0.5, binary=True),
    "logistic-large": Case("logistic", (3.0,), 0.5),
    "logistic-stores": Case("logistic", confounding=0.5, stores=150),
    "poisson-overdispersed": Case("poisson", confounding=0.3, uneven=True),
    "poisson-large": Case("poisson", (1.5,), 0.3),
}


def draw(case: Case, nobs: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw rows with the outcome y, treatments x0, x1, … and controls w0, w1, …."""
    w = rng.normal(size=(case.controls, nobs))
    h = np.sin(2 * w[0]) + 0.5 * w[1] + 0.3 * (w[2] ** 2 - 1) + 0.4 * w[0] * w[1]
    h += 0.5 * np.tanh(w[3] * w[4])
    if case.shape == "wiggly":
        h = np.sin(2 * w[:6]).sum(axis=0) + w[0] * w[1] / 2
    elif case.shape == "jumpy":
        h = 1.0 * (w[0] > 0) + (w[1] > 0.5) * w[2]
    columns = {f"w{j}": np.exp(v) if case.skewed else v for j, v in enumerate(w)}
    if case.stores:
        store = rng.integers(case.stores, size=nobs)
        h = h + np.cos(store)
        columns["store"] = np.char.add("s", store.astype(str))
    x = 0.6 * h + rng.normal(size=(len(case.theta), nobs))
    if case.binary:
        x[0] = rng.random(nobs) < expit(h - 1)
    index = case.theta @ x + case.confounding * h + case.level
    if case.loss == "logistic":
        y = 1.0 * (rng.random(nobs) < expit(index))
    elif case.loss == "poisson":
        y = rng.poisson(np.exp(index) * (rng.gamma(0.5, 2, nobs) if case.uneven else 1))
    else:
        y = index + rng.normal(size=nobs) * (np.exp(w[0] / 2) if case.uneven else 1)
    return pd.DataFrame({"y": y, **{f"x{j}": v for j, v in enumerate(x)}, **columns})


def coverage(name: str, nobs: int, runs: int, batch: bool = False) -> dict[str, float]:
    """Measure the first effect's bias, error and coverage over seeded runs.

    With `batch`, also give the RMSE over that of five-fold cross-fitting, by least
    squares on the features that the stream starts with.
    """
    case, rows = CASES[name], []
    treatments = ", ".join(f"x{j}" for j in range(len(case.theta)))
    model = OrthoSGD(f"y ~ treat({treatments}) + nuisance(...)", loss=case.loss)
    for run in range(runs):
        rng = np.random.default_rng([run, *name.encode()])
        sizes = np.diff([*range(0, nobs, 100_000), nobs])
        chunks: Any = (draw(case, size, rng) for size in sizes)
        chunks = list(chunks) if batch else chunks
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OrthoregWarning)
            results = model.fit(chunks)
        other = _cross_fitted(pd.concat(chunks)) if batch else np.nan
        rows.append((results.params["x0"], results.bse["x0"], bool(caught), other))
    estimate, error, warned, batched = np.array(rows).T
    miss = estimate - case.theta[0]
    return {
        "bias": miss.mean(),
        "RMSE": np.sqrt(np.mean(miss**2)),
        "mean std err": error.mean(),
        "coverage": np.mean(np.abs(miss) <= 1.96 * error),
        "warned": warned.mean(),
        "RMSE / batch": np.sqrt(
            np.mean(miss**2) / np.mean((batched - case.theta[0]) ** 2)
        ),
    }


def _cross_fitted(frame: pd.DataFrame) -> float:
    w, x = (frame.filter(regex=f"^{letter}").to_numpy() for letter in "wx")
    first = x[:WARM_UP] - x[:WARM_UP].mean(axis=0)
    rng = np.random.default_rng([0, 0])
    basis = choose_basis(w[:WARM_UP], first / first.std(axis=0), len(first), rng)
    model = OrthoGMM(frame["y"].to_numpy(), x, basis.expand(w)[1:].T)
    with warnings.catch_warnings(action="ignore", category=OrthoregWarning):
        return float(np.asarray(model.fit(learner="ols", moment="first").params)[0])


# The theorems' model: w is uniform on (−1, 1)², and x = m(w) + N(0, I).
THETA = np.array([-0.5, 1.0])
_NOISE = 0.1


def _wave(w: Floats) -> Floats:
    return np.sin(np.pi * w[:, 0])


def _m(w: Floats) -> Floats:
    return np.column_stack([_wave(w), w[:, 1]]) / 2


def _g(w: Floats) -> Floats:
    return (_wave(w) + w[:, 1] ** 2) / 2


def _sample(loss: str, nobs: int, rng: np.random.Generator) -> tuple[Floats, ...]:
    """Draw (y, x, w), where y is its mean plus a little noise, to expose the bias."""
    w = rng.uniform(-1, 1, (nobs, 2))
    x = _m(w) + rng.normal(size=(nobs, 2))
    mean = LOSSES[loss].mean(x @ THETA + _g(w))  # type: ignore[attr-defined]
    if loss == "squared":
        return mean + _NOISE * rng.normal(size=nobs), x, w
    return mean, x, w


def _gamma(loss: str, w: Floats) -> Floats:
    """Give E[ℓ″x | w] / E[ℓ″ | w], by quadrature along θ."""
    nodes, masses = np.polynomial.hermite_e.hermegauss(24)
    size = np.linalg.norm(THETA)
    index = (_m(w) @ THETA + _g(w))[:, None] + size * nodes
    weights = masses * LOSSES[loss].curvature(index, index)
    return _m(w) + np.outer(weights @ nodes / weights.sum(axis=1), THETA / size)


def _gradients(loss: str) -> tuple[Any, Any]:
    def in_g(theta: Floats, g: Floats, y: Floats, x: Floats) -> Floats:
        return LOSSES[loss].derivative(y, x @ theta + g)[:, None]

    return lambda theta, g, y, x: x * in_g(theta, g, y, x), in_g


def nuisance_errors(nobs: int = 400_000) -> pd.DataFrame:
    """Give the squared error of the averaged iterates, by the nuisances' error δ."""
    deltas, errors = [0.1, 0.14, 0.2, 0.28, 0.4], {}

    def run(loss: Any, data: Any, g: Floats, gamma: Any, step: float) -> float:
        path = sgd(loss, data, g, operator=gamma, step=step, batch_size=200)
        return float(((path[len(path) // 5 :].mean(axis=0) - THETA) ** 2).sum())

    for loss, step in ("squared", 0.05), ("logistic", 0.3), ("poisson", 0.02):
        data = _sample(loss, nobs, np.random.default_rng(0))
        w, own = data[2], _gradients(loss)
        wave, gamma = _wave(w), _gamma(loss, w)
        for delta in deltas:
            g, shift = _g(w) + delta * 2**0.5 * wave, delta * wave[:, None]
            found = {f"OSGD, {loss}": run(own, data, g, gamma + shift, step)}
            if loss == "squared":
                both = np.column_stack([g + _m(w) @ THETA, _m(w) + shift])
                found["plug-in"] = run(loss, data, g, None, step)
                found["orthogonal loss"] = run("partialled", data, both, None, step)
            for label, error in found.items():
                errors[label, delta] = error
    table = pd.Series(errors).unstack(0).rename_axis("nuisance error δ")
    return table[["plug-in", "orthogonal loss", *(f"OSGD, {loss}" for loss in LOSSES)]]


def step_floors(nobs: int = 100_000) -> pd.DataFrame:
    """Give the iterates' mean squared error with true nuisances, by step size."""
    y, x, w = _sample("squared", nobs, np.random.default_rng(1))
    floors = {}
    for step in 0.005, 0.01, 0.02, 0.04, 0.08:
        path = sgd("squared", (y, x, w), _g, operator=_m, step=step, batch_size=4)
        floors[step] = ((path[len(path) // 5 :] - THETA) ** 2).sum(axis=1).mean()
    return pd.DataFrame({"OSGD": floors}).rename_axis("step size")


class _Series:
    """Least squares on m^⅓ bins of each control: a slow learner, as theory assumes."""

    def __init__(self) -> None:
        self.w, self.target = np.empty((0, 2)), np.empty(0)

    def partial_fit(self, w: Floats, target: Floats) -> None:
        self.w, self.target = np.vstack([self.w, w]), np.r_[self.target, target]
        self.bins = round(len(self.w) ** (1 / 3) / 2)
        self.coef = np.linalg.lstsq(self._dummies(self.w), self.target, rcond=None)[0]

    def predict(self, w: Floats) -> Floats:
        return self._dummies(w) @ self.coef

    def _dummies(self, w: Floats) -> Floats:
        cells = ((w + 1) / 2 * self.bins).astype(int)
        return np.eye(self.bins)[cells].reshape(len(w), -1)


def nuisance_streams(runs: int = 10) -> pd.DataFrame:
    """Give each round's squared error, as the nuisance stream grows fourfold."""
    sizes, steps, errors = [125, 500, 2000, 8000, 32_000], 250, []

    def parameters(rng: np.random.Generator) -> Iterator[Any]:
        return (_sample("squared", 200 * steps, rng) for _ in sizes)

    def nuisances(rng: np.random.Generator) -> Iterator[Any]:
        for size in np.diff([0, *sizes]):
            _, x, w = _sample("squared", size, rng)
            yield _g(w) + rng.normal(size=size), x, w

    for run in range(runs):
        for label, operator in ("plug-in", None), ("OSGD", _Series()):
            rng = np.random.default_rng([2, run])
            streams = parameters(rng), nuisances(rng)
            path = osgd(
                "squared", *streams, _Series(), operator, step=0.2, batch_size=200
            )
            rounds = path[1:].reshape(len(sizes), steps, 2)[:, steps // 5 :]
            squared = ((rounds.mean(axis=1) - THETA) ** 2).sum(axis=1)
            errors.append(pd.Series(squared, sizes, name=label))
    table = pd.DataFrame(errors).groupby(level=0, sort=False).mean().T
    return table.rename_axis("nuisance rows m")


def slopes(table: pd.DataFrame) -> pd.Series:
    """Give each column's slope on the index, both in logs."""
    fitted = np.polyfit(np.log(table.index.to_numpy(float)), np.log(table), 1)
    return pd.Series(fitted[0], table.columns)


def theorems(path: str) -> None:
    """Draw the theorems to `path`, and print the slopes."""
    figure = require("matplotlib.figure", "plot").Figure((12, 4), layout="constrained")
    tables = {
        "Theorem 1: nuisance error": nuisance_errors(),
        "Theorem 1: the step's floor": step_floors(),
        "Theorem 2: a growing nuisance stream": nuisance_streams(),
    }
    print("| Panel | Gradient | Slope |\n|---|---|---|")
    for axes, (title, table) in zip(figure.subplots(1, 3), tables.items(), strict=True):
        for name, slope in slopes(table).items():
            color = {"plug-in": "C3", "orthogonal loss": "C2", "OSGD, logistic": "C1"}
            color["OSGD, poisson"] = "C4"
            label = f"{name}: slope {slope:.2f}"
            axes.loglog(table[name], "o-", color=color.get(name, "C0"), label=label)
            print(f"| {title} | {name} | {slope:.2f} |")
        axes.set(title=title, xlabel=table.index.name, ylabel="squared error of θ")
        axes.set_xticks(table.index, [f"{tick:,g}" for tick in table.index])
        axes.set_xticks([], minor=True)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    """Run one study, and print a markdown table."""
    parser = argparse.ArgumentParser("python -m orthoreg.simulation.streams")
    studies = parser.add_subparsers(dest="study", required=True)
    drawing = studies.add_parser("theorems", help="draw the paper's two theorems")
    drawing.add_argument("--output", default="stream-theorems.png")
    study = studies.add_parser("coverage", help="measure OrthoSGD's intervals")
    study.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    study.add_argument("--rows", type=int, default=20_000)
    study.add_argument("--runs", type=int, default=400)
    options = parser.parse_args(argv)
    if options.study == "theorems":
        theorems(options.output)
        return
    for position, name in enumerate(options.cases):
        batch = name == "squared" and options.rows <= 100_000
        found = coverage(name, options.rows, options.runs, batch)
        if not position:
            print(f"| Case | {' | '.join(found)} |\n{'|---' * (1 + len(found))}|")
        digits = 4, 4, 4, 3, 2, 3
        cells = [f"{v:.{d}f}" for v, d in zip(found.values(), digits, strict=True)]
        print(f"| {name} | {' | '.join(cells).replace('nan', '')} |", flush=True)


if __name__ == "__main__":
    main()
