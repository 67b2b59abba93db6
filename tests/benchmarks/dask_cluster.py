"""Fit more rows than two workers can hold, with and without a worker's restart.

    python tests/benchmarks/dask_cluster.py [gigabytes]

The partitions are generated when they are read, so the time of one such pass is
shown beside the fit's.
"""

import sys
import threading

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from harness import FORMULA, peak_gb, timed

import orthoreg

COLUMNS, ROWS = 100, 100_000


def partition(number, rows=ROWS):
    rng = np.random.default_rng(number)
    x = rng.random((COLUMNS, rows))
    d = x[:20].sum(axis=0) + rng.exponential(size=rows)
    y = 3 * d + 2 * x[10:30].sum(axis=0) + rng.uniform(-1, 1, rows)
    names = [f"x{j}" for j in range(COLUMNS)]
    return pd.DataFrame(x.T, columns=names, copy=False).assign(d=d, y=y)


def main(gigabytes=8.0):
    count = int(np.ceil(gigabytes * 1e9 / (8 * (COLUMNS + 2) * ROWS)))
    data = dd.from_map(partition, range(count), meta=partition(0, 0))
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(2, threads_per_worker=1, memory_limit="2GB", **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: orthoreg.__version__)  # so that no timing holds an import
        _, reading = timed(lambda: data.map_partitions(len).compute())
        calm, seconds = timed(lambda: orthoreg.plr(FORMULA, data).fit(learner="lasso"))
        workers = client.run(peak_gb)
        restart = threading.Timer(
            0.6 * seconds, client.restart_workers, [[min(workers)]]
        )
        restart.start()
        disturbed, longer = timed(
            lambda: orthoreg.plr(FORMULA, data).fit(learner="lasso")
        )
        restarted = min(workers) not in client.scheduler_info()["workers"]
        restart.join()
    gap = np.abs(disturbed.summary_frame() - calm.summary_frame()).to_numpy().max()
    figures = {
        "Rows x controls": f"{calm.nobs:,} x {COLUMNS}",
        "Size": f"{8 * (COLUMNS + 2) * calm.nobs / 1e9:.1f} GB",
        "One pass that only generates the rows": f"{reading:.1f} s",
        "Formula to results": f"{seconds:.1f} s",
        "Estimate; the truth is 3": f"{calm.params['d']:.5f} ({calm.bse['d']:.5f})",
        "Peak memory of a worker": f"{max(workers.values()):.2f} GB",
        "Peak memory of the client": f"{peak_gb():.2f} GB",
        "A worker was restarted during the second fit": f"{restarted}",
        "Second fit": f"{longer:.1f} s",
        "Largest difference between the two tables": f"{gap:.1g}",
    }
    print("| Two workers of 2 GB | |\n|---|---|")
    print(*(f"| {name} | {value} |" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
