"""An elasticity for each product, beside the pooled fit and pyfixest."""

import io
import time
from functools import partial

import numpy as np
from harness import fit, isolated, peak_gb, timed

from orthoreg.simulation.catalogue import draw

WEEKS = 100
REST = "nuisance(x1, x2) + absorb(sku, week)"
POOLED = f"log_units ~ treat(np.log(price)) + {REST}"
EACH = f"log_units ~ treat(np.log(price)):C(sku) + {REST}"
_PATIENCE = 30  # seconds after which pyfixest is given no larger size


def _frame(products):
    return draw("linear controls", np.random.default_rng(0), products, WEEKS)[0]


def _orthoreg(products, learner):
    frame = _frame(products)
    results, seconds = timed(partial(fit, frame, EACH, learner=learner), 2)
    peak = peak_gb()
    results.save(file := io.BytesIO())
    pooled = timed(partial(fit, frame, POOLED, learner=learner), 2)[1]
    return {
        "products": f"{products:,}",
        "learner": learner,
        "seconds": seconds,
        "time / pooled fit's": seconds / pooled,
        "peak GB": peak,
        "saved MB": file.tell() / 1e6,
    }


def catalogue_speed(options):
    """Products by 100 weeks, with product and week effects; the best of two rounds."""
    sizes = [products // options.shrink for products in (1_000, 10_000)]
    return [isolated(_orthoreg, k, x) for x in ("auto", "lasso") for k in sizes]


def _beside_pyfixest(products):
    import pyfixest

    frame = _frame(products).assign(log_price=lambda rows: np.log(rows.price))
    formula = "log_units ~ i(sku, log_price) + x1 + x2 | sku + week"
    # Compile and import everything first.
    pyfixest.feols(formula, frame[frame.sku < 5], vcov="hetero")
    ours, seconds = timed(partial(fit, frame, EACH, learner="ols", folds=1))
    start = time.perf_counter()
    peer = pyfixest.feols(formula, frame, vcov="hetero")
    theirs = time.perf_counter() - start
    slopes = peer.coef().filter(like="log_price").to_numpy()
    return {
        "products": f"{products:,}",
        "seconds": seconds,
        "pyfixest's seconds": theirs,
        "pyfixest's peak GB": peak_gb(),
        "largest difference": float(np.abs(ours.params - slopes).max()),
    }


def catalogue_pyfixest(options):
    """The same least squares, at sizes that double while pyfixest can fit them."""
    from orthoreg.formula.matrices import memory

    table, products = [], 500 // options.shrink
    while True:
        table.append(row := isolated(_beside_pyfixest, products))
        # Its memory grows with the square of the products.
        full = 4e9 * row["pyfixest's peak GB"] > memory()
        if full or row["pyfixest's seconds"] > _PATIENCE or options.shrink > 1:
            return table
        products *= 2
