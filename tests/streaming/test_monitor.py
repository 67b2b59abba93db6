import numpy as np
import pytest

from orthoreg.streaming import monitor


def test_the_path_stays_small_and_keeps_both_ends():
    trace = np.empty((0, 2))
    for rows in np.geomspace(4096, 1e12, 3000):
        trace = monitor.traced(trace, np.array([rows, 0.0]))
        assert len(trace) <= 200
    assert trace[[0, -1], 0] == pytest.approx([4096, 1e12])


def test_shuffled_rows_raise_no_alarm_despite_tails_and_rare_levels():
    rng = np.random.default_rng(0)
    columns = rng.lognormal(0, 2, 400_000), rng.random(400_000) < 1e-4
    values = np.column_stack(columns)
    drift = monitor.Drift.start(values[:4000])
    for batch in np.split(values[4000:], 198):
        drift, alarm = drift.plus(batch)
        assert not alarm
    assert drift.squares == pytest.approx(len(values) * values.var(axis=0))
