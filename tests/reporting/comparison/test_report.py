from synthetic_runs import build_synthetic_run, read_csv_rows

from fl_crypt.reporting import plotting
from fl_crypt.reporting.comparison.report import TableOptions, write_comparison


def test_write_comparison_shows_final_evaluation(tmp_path, monkeypatch):
    """In bf16, the last round can rank two methods in the opposite order."""
    runs = [
        build_synthetic_run("", curve=[0.81], final=0.79),
        build_synthetic_run("strategy=fedprox", curve=[0.78], final=0.8),
    ]
    figures = []
    plot_final_accuracies = plotting.plot_final_accuracies

    def record_figure(*arguments):
        figures.append(plot_final_accuracies(*arguments))
        return figures[-1]

    monkeypatch.setattr(plotting, "plot_final_accuracies", record_figure)

    write_comparison(runs, "", tmp_path, [], TableOptions())

    rows = read_csv_rows(tmp_path / "report/table.csv")
    assert [float(row["mean"]) for row in rows] == [0.79, 0.8]
    seed_markers = figures[0].axes[0].lines[::2]
    assert [line.get_xdata()[0] for line in seed_markers] == [0.79, 0.8]


def test_write_comparison_marks_privacy_personalisation_and_validation(tmp_path):
    privacy = {"epsilon": 2.5, "delta": 1e-5, "neighbours": "one image replaced"}
    runs = [
        build_synthetic_run(f1=0.91),
        build_synthetic_run("label=Private", privacy=privacy, f1=0.8),
        build_synthetic_run("label=Local", personal=True, f1=0.95),
        build_synthetic_run("data.source.evaluate=val", f1=0.7),
    ]

    write_comparison(runs, "", tmp_path, [], TableOptions(metric="macro_f1"))

    markdown = (tmp_path / "report/table.md").read_text()
    assert "| FedAvg | 91.0 | 70.0 (validation) |" in markdown
    assert "| Private | 80.0 (ε=2.5) | - |" in markdown
    assert "delta 1e-05; neighbours: one image replaced" in markdown
    assert "| Local † | +4.0 | - |" in markdown
    assert "† Personalised models" in markdown
