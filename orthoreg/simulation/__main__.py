"""Run a Monte Carlo study: ``python -m orthoreg.simulation STUDY``."""

import argparse
import importlib
from collections.abc import Sequence

from orthoreg.errors import OrthoregError

# A study is a module with configure(parser) and run(options).
STUDIES = {
    name: importlib.import_module(f"orthoreg.simulation.{name}")
    for name in (
        "validity",
        "shapes",
        "holdout",
        "sizes",
        "applied",
        "placebo",
        "average_effects",
        "families",
        "catalogue",
        "demand",
        "staggered",
        "experiments",
        "theorems",
        "streams",
    )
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
