"""Run a Monte Carlo study: ``python -m orthoreg.simulation STUDY``."""

import argparse
from collections.abc import Sequence

from orthoreg.errors import OrthoregError
from orthoreg.simulation import (
    applied,
    experiments,
    holdout,
    placebo,
    shapes,
    sizes,
    streams,
    theorems,
    validity,
)

# A study is a module with configure(parser) and run(options).
STUDIES = {
    "validity": validity,
    "shapes": shapes,
    "sizes": sizes,
    "applied": applied,
    "holdout": holdout,
    "placebo": placebo,
    "experiments": experiments,
    "theorems": theorems,
    "streams": streams,
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the study that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m orthoreg.simulation")
    commands = parser.add_subparsers(dest="study", required=True)
    for name, module in STUDIES.items():
        about = module.__doc__
        module.configure(commands.add_parser(name, help=about, description=about))
    options = parser.parse_args(arguments)
    try:
        STUDIES[options.study].run(options)
    except OrthoregError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
