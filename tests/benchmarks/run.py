"""Run benchmarks by name, and print each as a markdown table.

    python tests/benchmarks/run.py speed
    python tests/benchmarks/run.py all --data ../shared/data

The peers come from ``pip install doubleml econml pyfixest lightgbm``.
"""

import argparse
import importlib
import os
import platform
import warnings
from pathlib import Path

CASES = {
    "peers": ["speed", "error"],
    "default": ["nonlinear", "overhead", "million", "real_error"],
    "targets": ["small", "imports", "juice", "scaling", "memory", "absorb"],
    "families": ["poisson"],
    "catalogue": ["catalogue_speed", "catalogue_pyfixest"],
    "staggered": ["staggered"],
    "streams": ["stream_speed", "stream_memory"],
}
THREADS = ["OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON"]


def main():
    names = {name: module for module, group in CASES.items() for name in group}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=[*names, "all"])
    parser.add_argument("--threads", type=int, default=1, help="for every method")
    parser.add_argument("--data", type=Path, help="folder of the real data sets")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divide the sizes, for a trial run"
    )
    options = parser.parse_args()
    # These must be set before numpy loads.
    os.environ.update({f"{name}_NUM_THREADS": str(options.threads) for name in THREADS})
    import harness

    warnings.simplefilter("ignore")
    print(
        f"{platform.platform()}, Python {platform.python_version()}, "
        f"{options.threads} of {os.cpu_count()} threads, sizes / {options.shrink}\n"
    )
    for name in names if "all" in options.cases else options.cases:
        case = getattr(importlib.import_module(names[name]), name)
        print(f"### {name}\n\n{case.__doc__}\n", flush=True)
        harness.print_table(case(options))


if __name__ == "__main__":
    main()
