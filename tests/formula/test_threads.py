"""Dask's threads look up their partitions' labels in one shared index."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from orthoreg.formula.columns import positions


def test_threads_that_share_new_levels_find_every_label():
    values, start = np.arange(50_000.0), threading.Barrier(3)

    def find(levels):
        start.wait()
        return positions(values[-50:], levels)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            for found in pool.map(find, [pd.Index(values)] * 3):
                np.testing.assert_array_equal(found, values[-50:])
