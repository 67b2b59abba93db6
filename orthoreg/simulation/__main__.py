"""The table of Monte Carlo studies: ``python -m orthoreg.simulation STUDY``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from orthoreg import OrthoregError
from orthoreg.simulation import (
    applied,
    average_effects,
    catalogue,
    demand,
    experiments,
    families,
    holdout,
    moments,
    placebo,
    shapes,
    staggered,
    streams,
    theorems,
)
from orthoreg.simulation.study import Study, count, cross, some_of

_AUTO = {"default": "auto"}

STUDIES = {
    "shapes": Study(
        "The fit with no options, under confounding of many shapes",
        shapes.trial,
        lambda given: shapes.settings(given.rows, harder=given.designs),
        runs=400,
        flags={
            "--rows": {"type": count, "default": 2000},
            "--designs": {"action": "store_true", "help": "harder ones, not the grid"},
        },
    ),
    "holdout": Study(
        "Folds that hold out a range, an extreme value or a cell of the controls",
        holdout.trial,
        lambda given: cross(design=holdout.DESIGNS, learner=["OLS", *given.learners]),
        runs=200,
        flags={"--learners": some_of(holdout.LEARNERS)},
    ),
    "applied": Study(
        "Panels, time series, weights, instruments and modifiers",
        applied.trial,
        lambda given: applied.settings(),
        runs=1000,
    ),
    "placebo": Study(
        "How often clustered errors reject a law that has no effect",
        placebo.trial,
        lambda given: cross(treated=[5, 10, 25], learner=[given.learner]),
        runs=1000,
        flags={"--learner": {"default": "lasso"}},
    ),
    "average_effects": Study(
        "irm, where its estimands differ",
        average_effects.trial,
        lambda given: cross(design=given.designs, learner=[given.learner]),
        runs=1000,
        flags={"--designs": some_of(average_effects.DESIGNS), "--learner": _AUTO},
    ),
    "staggered": Study(
        "did, under curved trends and in a panel of 50 states",
        staggered.trial,
        lambda given: staggered.settings(given.only),
        runs=400,
        flags={"--only": {"choices": ["curved", "states"]}},
    ),
    "families": Study(
        "Poisson and logit fits under nonlinear confounding",
        families.trial,
        lambda given: cross(case=given.cases, learner=[given.learner]),
        runs=400,
        flags={"--cases": some_of(families.CASES), "--learner": _AUTO},
    ),
    "catalogue": Study(
        "Many products' elasticities, and what shrinking them gains",
        catalogue.trial,
        lambda given: cross(design=given.designs),
        runs=200,
        flags={"--designs": some_of(catalogue.DESIGNS)},
    ),
    "demand": Study(
        "Uniform bands, and the intervals of price scenarios",
        demand.trial,
        lambda given: cross(design=given.designs, learner=[given.learner]),
        runs=400,
        flags={"--designs": some_of(demand.DESIGNS), "--learner": _AUTO},
    ),
    "streams": Study(
        "OrthoSGD's error, coverage and warnings",
        streams.trial,
        lambda given: cross(case=streams.expand(given.cases), n=[given.rows]),
        runs=400,
        flags={
            "--cases": some_of([*streams.CASES, *streams.GROUPS], streams.LOSSES),
            "--rows": {"type": count, "default": 20_000},
        },
    ),
    "validity": Study(
        "The automatic choice of moment, when a learner fits well or badly",
        moments.choice,
        lambda given: moments.settings(
            given.groups, given.rows, stack_runs=given.stack_runs
        ),
        runs=400,
        flags={
            "--groups": some_of("ABCD"),
            "--rows": {"type": count, "default": 2000},
            "--stack-runs": {"type": count, "default": 40, "help": "0 for no stack"},
        },
    ),
    "sizes": Study(
        "How often the tests of Gaussianity and of dependence reject a true null",
        moments.rejections,
        lambda given: moments.NULLS,
        runs=1000,
    ),
    "experiments": Study(
        "The three experiments of Mackey, Syrgkanis and Zadik (2018), with figures",
        experiments.trial,
        experiments.settings,
        runs=40,
        flags={"--output": {"type": Path, "default": Path(), "help": "a folder"}},
        report=experiments.report,
    ),
    "theorems": Study(
        "The two theorems on SGD under nuisances, with a figure",
        theorems.trial,
        theorems.settings,
        runs=10,
        flags={
            "--rows": {"type": count, "default": 200_000, "help": "per path"},
            "--figure": {"type": Path, "default": "stream-theorems.png"},
        },
        report=theorems.report,
    ),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the study that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m orthoreg.simulation")
    commands = parser.add_subparsers(dest="study", required=True)
    for name, study in STUDIES.items():
        about = study.about
        study.configure(commands.add_parser(name, help=about, description=about))
    options = parser.parse_args(arguments)
    try:
        STUDIES[options.study].run(options)
    except OrthoregError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
