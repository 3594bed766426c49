"""Every output shows an epsilon with its adjacency relation, replace-one value and prior part."""

import html

from helpers import REPOSITORY_ROOT
from synthetic_runs import build_synthetic_run, read_csv_rows

from fl_crypt.reporting import run_report
from fl_crypt.reporting.comparison.report import TableOptions, write_comparison
from fl_crypt.reporting.comparison.summary import summarise_runs, write_summary_files
from fl_crypt.reporting.console import print_results, print_sweep
from fl_crypt.reporting.loader import read_reported_run
from fl_crypt.reporting.tables import list_privacy_notes
from fl_crypt.runs.directory import RunDirectory

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
DP_SGD_RUN = RunDirectory(FIXTURES / "format-2-methods/dp-sgd")
RELATION = "one training image of a client zeroed out, with each client's image count public"
PRIVACY = {
    "epsilon": 3.0,
    "replace_one_epsilon": 4.25,
    "prior_epsilon": 1.5,
    "delta": 1e-5,
    "neighbours": RELATION,
}


def assert_has_privacy_columns(row):
    for name, value in PRIVACY.items():
        assert row[name] == str(value)


def test_run_outputs_show_all_epsilons(tmp_path, monkeypatch, capsys):
    run = read_reported_run(DP_SGD_RUN)
    run.results["privacy"] = PRIVACY
    run.results["rounds"][-1]["epsilon"] = PRIVACY["epsilon"]
    monkeypatch.setattr(run_report, "read_reported_run", lambda _: run)

    page_path = run_report.write_run_report(RunDirectory(tmp_path))
    print_results(run.results)

    for text in (capsys.readouterr().out, html.unescape(page_path.read_text())):
        assert f"3 (replace-one 4.25, prior 1.5) at delta 1e-05; neighbours: {RELATION}" in text
    assert_has_privacy_columns(read_csv_rows(tmp_path / "report/metrics.csv")[0])
    first_round, last_round = read_csv_rows(tmp_path / "report/rounds.csv")
    assert_has_privacy_columns(last_round)
    assert (first_round["neighbours"], first_round["replace_one_epsilon"]) == (RELATION, "")


def test_comparison_outputs_show_all_epsilons(tmp_path, capsys):
    runs = [
        build_synthetic_run("privacy=dp_sgd", 0, privacy=PRIVACY | {"prior_epsilon": 1.0}),
        build_synthetic_run("privacy=dp_sgd", 1, privacy=PRIVACY),
    ]

    page_path = write_comparison(runs, "", tmp_path, ["tex"], TableOptions())
    job_rows, summary_rows = summarise_runs(runs)
    write_summary_files(tmp_path, job_rows, summary_rows)
    print_sweep(summary_rows)

    paths = [page_path, tmp_path / "report/table.md", tmp_path / "report/table.tex"]
    for text in (capsys.readouterr().out, *(html.unescape(path.read_text()) for path in paths)):
        assert "3, replace-one 4.25, prior 1.5" in text
        assert RELATION in text
    assert len(summary_rows) == 1
    for name in ("report/table", "summary", "jobs"):
        assert_has_privacy_columns(read_csv_rows(tmp_path / f"{name}.csv")[-1])


def test_comparison_shares_column_between_private_and_non_private_runs(tmp_path):
    runs = [
        build_synthetic_run("privacy=dp_sgd", privacy=PRIVACY),
        build_synthetic_run("privacy=none"),
    ]
    write_comparison(runs, "", tmp_path, [], TableOptions())
    private_row, non_private_row = read_csv_rows(tmp_path / "report/table.csv")
    assert private_row["setting"] == non_private_row["setting"]


def test_print_results_states_guarantee_and_secure_aggregation(capsys):
    results = RunDirectory(FIXTURES / "format-1-methods/dp").read_results()
    privacy = {"epsilon": 2.5, "delta": 1e-5, "neighbours": "one image replaced"}

    print_results(results | {"privacy": privacy, "secure": True})
    output = capsys.readouterr().out
    assert "epsilon 2.5 at delta 1e-05; neighbours: one image replaced" in output
    assert "Secure aggregation: yes" in output

    print_results(results)
    assert "Secure aggregation: no" in capsys.readouterr().out


def test_print_results_corrects_stored_add_remove_relation(capsys):
    print_results(DP_SGD_RUN.read_results())
    output = capsys.readouterr().out
    assert f"neighbours: {RELATION}. The replace-one epsilon is larger" in output
    assert "added or removed" not in output


def test_list_privacy_notes_flags_gaps_of_stored_run():
    results = DP_SGD_RUN.read_results()
    assert len(list_privacy_notes(results)) == 2

    results["manifest"]["settings"] |= {"train.augment": True, "model.name": "local-dir:earlier"}
    _, initial_weights_note, augmentation_note, _ = list_privacy_notes(results)
    assert "model that it started from" in initial_weights_note
    assert "not valid" in augmentation_note
