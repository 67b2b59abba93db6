"""Options and checkpoints."""

import os
import pickle
import subprocess
import sys

import pytest

from orthoreg import OrthoregError, OrthoSGD, saved


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": "huber"}, '"squared", "logistic", "poisson"'),
        ({"gradient": "adam"}, '"orthogonal" or "plugin"'),
        ({"seed": -1}, "whole number"),
        ({"missing": "none"}, '"drop" or "raise"'),
        ({"weights": [1, 2]}, "name of a column"),
        ({"weights": [1, 2]}, "weights must be the name"),
        ({"cov_type": "CR3"}, "no cluster=, .* 'HC1' or 'HC0'"),
        ({"cov_type": "HC1", "cluster": "a"}, "'cluster' or 'CR3'"),
        ({"cov_type": "CR3", "cluster": ["a", "b"]}, "two ways"),
        ({"cov_type": "HAC"}, "blocks of time"),
        ({"folds": 3}, "orthoreg.plr does"),
        ({"folds": 3, "loss": "logistic"}, 'family="binomial"'),
        ({"family": "poisson"}, 'Use loss="poisson"'),
        ({"step": 0.1}, "no option step"),
        ({"learner": "lasso"}, "partial_fit and predict"),
    ],
)
def test_a_bad_option_says_what_is_allowed(new_model, options, cause):
    with pytest.raises(OrthoregError, match=cause):
        new_model(**options)


@pytest.mark.parametrize("marker", ["instrument", "absorb"])
def test_batch_only_markers_are_refused(marker):
    with pytest.raises(OrthoregError, match=f"do not support {marker}"):
        OrthoSGD(f"y ~ treat(d) + {marker}(z)")


@pytest.mark.parametrize("term", ["absorb(a)", "nuisance(I(1 + lag(a)))"])
def test_a_refusal_names_the_batch_model_of_the_same_family(term):
    with pytest.raises(OrthoregError, match=r'\(\)\. .*plr\(\.+, family="poisson"\)'):
        OrthoSGD(f"y ~ treat(d) + {term}", loss="poisson")


def test_fit_starts_afresh_and_follows_the_seed(draw, new_model, running):
    frame = draw(1000)
    again, same, other = (
        m.fit(frame) for m in (running, new_model(), new_model(seed=1))
    )
    assert running.nobs == 1000
    assert again.params["d"] == same.params["d"] != other.params["d"]


def test_a_failed_fit_keeps_the_earlier_state(draw, running):
    with pytest.raises(OrthoregError, match="400 more"):
        running.fit(draw(100))
    assert running.nobs == 5000


RESUME = """
import sys
import pandas as pd
from orthoreg import OrthoSGD

rows = pd.read_pickle("rows.pkl")
for path in sys.argv[1:]:
    model = OrthoSGD.load(path)
    results = model.partial_fit(rows.iloc[model.nobs :]).results()
    print(results.params.iloc[0].hex(), results.bse.iloc[0].hex())
"""


@pytest.mark.slow
def test_resuming_in_a_new_process_equals_never_stopping(draw, tmp_path):
    def halved(x):
        return x / 2

    frame = draw(36_000, "poisson").astype({"store": "category"})
    frame.to_pickle(tmp_path / "rows.pkl")
    formula = "y ~ treat(halved(d)) + nuisance(center(a), bs(b, df=4), store)"
    model = OrthoSGD(formula, loss="poisson")
    # Before any row, in the warm-up, and while rows are kept for the basis to grow.
    stops = ["0", "1000", "30000"]
    for stop in stops:
        model.partial_fit(frame.iloc[model.nobs : int(stop)]).save(tmp_path / stop)
    results = model.partial_fit(frame.iloc[model.nobs :]).results()
    threads = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")}
    done = subprocess.run(
        [sys.executable, "-c", RESUME, *stops],
        cwd=tmp_path,
        env=os.environ | threads,
        capture_output=True,
        text=True,
    )
    expected = [results.params.iloc[0].hex(), results.bse.iloc[0].hex()]
    assert done.stdout.split() == expected * 3, done.stderr


def test_a_checkpoint_is_versioned_plain_data(started, tmp_path):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            assert (module, name) == ("orthoreg.saved", "restore")
            return lambda *arguments: arguments

    started.save(tmp_path / "model")
    with open(tmp_path / "model", "rb") as file:
        version, state = Reader(file).load()
    assert version == saved.FORMAT_VERSION
    assert "'$': 'pickle'" not in repr(state)


def test_a_failed_save_keeps_the_last_checkpoint(draw, running, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    running.save(tmp_path / "model")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        running.partial_fit(draw(10)).save(tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]
    assert OrthoSGD.load(tmp_path / "model").nobs == 5000


def test_load_refuses_what_is_no_checkpoint(running, tmp_path):
    running.results().save(tmp_path / "results")
    with pytest.raises(OrthoregError, match=r"statsmodels\.api\.load"):
        OrthoSGD.load(tmp_path / "results")
    (tmp_path / "cut").write_bytes(pickle.dumps(running)[:1000])
    with pytest.raises(OrthoregError, match="not a whole OrthoSGD checkpoint"):
        OrthoSGD.load(tmp_path / "cut")


def test_the_state_keeps_its_size_while_the_basis_does(draw, new_model):
    model, chunk = new_model("a"), draw(40_960)
    sizes = [len(pickle.dumps(model.partial_fit(chunk))) for _ in range(4)]
    assert max(sizes) < 1.1 * sizes[0]
