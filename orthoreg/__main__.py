"""``python -m orthoreg``: a first fit, on simulated pricing data."""

import argparse

import orthoreg
from orthoreg.simulation.pricing import PRICE_EFFECT, pricing_data

FORMULA = "demand ~ treat(price) + nuisance(season, ...)"


def main() -> None:
    """Print the formula, the summary and the true effect."""
    argparse.ArgumentParser("python -m orthoreg", description=__doc__).parse_args()
    print(f"Formula: {FORMULA}\n")
    print(orthoreg.plr(FORMULA, pricing_data()).fit().summary())
    print(f"\nTrue effect of price (theta): {PRICE_EFFECT}")


if __name__ == "__main__":
    main()
