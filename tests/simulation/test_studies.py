"""Each study's command, at a tiny size."""

import numpy as np
import pandas as pd
import pytest

from orthoreg.simulation import experiments
from orthoreg.simulation.__main__ import main
from orthoreg.simulation.designs import EFFECT
from orthoreg.simulation.study import summarise


@pytest.fixture
def study(tmp_path, capsys):
    """Give a function from a command line to its printed tables and its runs."""

    def table(text):
        header, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines())
        return pd.DataFrame(rows, columns=header)

    def run(*arguments):
        main([*arguments, "--jobs", "1", "--csv", str(tmp_path / "runs.csv")])
        tables = map(table, capsys.readouterr().out.split("\n\n"))
        return *tables, pd.read_csv(tmp_path / "runs.csv")

    return run


def test_validity_prints_a_row_per_cell_of_the_groups_asked_for(study):
    table, runs = study("validity", "--groups", "A", "--runs", "2", "--rows", "300")
    assert len(table) == 8 and not table.duplicated(["Noise", "Varying"]).any()
    assert len(runs) == 16
    assert (runs.error.abs() < 5 * runs.std_err).all()


@pytest.mark.slow
def test_validity_adds_the_stack_where_higher_order_fails(study):
    table, _ = study(
        "validity", "--groups", "D", "--runs", "2", "--stack-runs", "1", "--rows", "100"
    )
    assert table.Learner.tolist() == ["boosting", "stack"]
    assert table.Runs.tolist() == ["2", "1"]


def test_the_table_summarises_runs_as_its_headings_say():
    columns = {"n": 100, "design": ["b"] * 4 + ["a"], "run": [0, 1, 2, 3, 0]}
    columns |= {"error": [3.0, -1, 1, 1, 0], "std_err": [1, 1, 0.5, 0.5, 1]}
    columns |= {"covers": [False, True, False, False, True]}
    table = summarise(pd.DataFrame(columns).assign(peer_error=[2, -2, 2, 2, np.nan]))
    assert table.iloc[0].to_dict() == {
        "Design": "b",
        "Runs": 4,
        "Bias": "1.0000",
        "RMSE": f"{np.sqrt(3):.4f}",
        "Std err": "0.7500",
        "Covers": "0.250",
        "Peer RMSE": "2.0000",
    }
    assert table["Peer RMSE"][1] == ""


def test_sizes_tests_gaussianity_only_where_it_holds(study):
    table, runs = study("sizes", "--runs", "2")
    gaussian, independent = table.Noise == "gaussian", table.Clusters == "0"
    assert ((table["Jarque-Bera"] != "") == (gaussian & independent)).all()
    assert ((table["Joint (robust)"] != "") == (gaussian & ~independent)).all()
    rate = table.Dependence.astype(float).mean()
    assert rate == pytest.approx(runs.dependence.mean())


def test_placebo_tests_the_law_under_each_covariance(study):
    table, _ = study("placebo", "--runs", "2")
    assert table.Treated.tolist() == ["5", "10", "25"]
    assert {"Cluster rejects", "CR3 rejects"} < set(table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("shapes --rows 300", 18),
        ("shapes --designs --rows 300", 7),
        ("holdout --learners lasso ols", 24),
        ("average_effects --designs ATE ATT LATE --learner lasso", 3),
        ("staggered --only states", 5),
        ("families --cases logit --learner lasso", 1),
        ("catalogue --designs categories", 1),
        ("demand --designs counts --learner lasso", 1),
        ("streams --cases squared weeks --rows 1000", 2),
    ],
)
def test_a_study_prints_a_row_for_each_design(study, command, rows):
    table, runs = study(*command.split(), "--runs", "1")
    assert len(table) == len(runs) == rows
    assert (table.Runs == "1").all() and (table.iloc[0] != "").all()


@pytest.mark.slow
def test_experiments_writes_three_figures_and_two_tables(study, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    small = {"n": 300, "p": 20, "sparsity": 5}
    caveats = {"tuned": {**small, "tuned": True}, "rare": {**small, "prevalence": 0.1}}
    monkeypatch.setattr(experiments, "_MAIN", (300, 20))
    monkeypatch.setattr(experiments, "_MAIN_SPARSITY", 5)
    monkeypatch.setattr(
        experiments, "_SPARSITIES", {(200, 20): (2,), (300, 20): (2, 5)}
    )
    monkeypatch.setattr(experiments, "_CAVEATS", caveats)
    folder = tmp_path / "figures"
    table, changed, runs = study("experiments", "--runs", "2", "--output", str(folder))
    assert {path.name for path in folder.iterdir()} == {
        "histograms.png",
        "sparsity.png",
        "shapes.png",
    }
    assert table[["Sparsity", "Runs"]].to_numpy().tolist() == [["2", "2"], ["5", "10"]]
    assert changed.Design.tolist() == ["tuned", "rare"]
    rare = runs.query("caveat == 'rare' and moment == 'kurtosis'")
    assert changed["kurtosis"][1].startswith(f"{rare.coef.mean() - EFFECT:+.3f}")


def test_second_order_removes_the_bias_of_the_papers_fixed_penalty():
    errors = [experiments.trial(seed, 2000, 200, 60).coef - EFFECT for seed in range(5)]
    bias = pd.concat(errors, axis=1).mean(axis=1)
    assert bias["first"] < -0.2
    assert bias[["skewness", "kurtosis", "stein"]].abs().max() < 0.06


@pytest.mark.parametrize(
    "arguments",
    [
        ["sizes", "--runs", "0"],
        ["validity", "--rows", "-1"],
        ["experiments", "--quick", "--runs", "2"],
    ],
)
def test_a_bad_option_ends_with_a_usage_message(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert "error:" in capsys.readouterr().err


@pytest.mark.slow
def test_applied_lists_each_design_and_stein_covers_more_when_runs_are_pooled(study):
    table, runs = study("applied", "--runs", "2")
    assert table.Design[table.Misfit == "False"].is_unique
    assert runs["auto covers"][~runs.misfit].mean() > 0.7
    misfit = runs[runs.misfit]
    assert misfit["first covers"].mean() < 0.2 < 0.7 < misfit["stein covers"].mean()
