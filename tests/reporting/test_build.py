import re
import shutil

import pytest
from helpers import REPOSITORY_ROOT
from synthetic_runs import read_csv_rows

import fl_crypt
from fl_crypt.cli import run as cli
from fl_crypt.system.errors import InputError

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 90}, "such as 0.9"),
        ({"metric": "auc"}, "must be one of"),
        ({"metric": "macro_auc"}, "none of these runs measured"),
        ({"labels": {"Typo": "x"}}, "'Typo': the table has no such"),
        ({"formats": ["doc"]}, "formats must be"),
        ({"output": FIXTURES / "format-1/run"}, "something other than a comparison"),
    ],
)
def test_report_rejects_invalid_options_before_writing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fl_crypt.report([FIXTURES / "format-1-sweep"], **{"output": tmp_path / "output"} | options)
    assert not list(tmp_path.iterdir())


def test_report_rejects_directory_without_run(tmp_path):
    with pytest.raises(InputError, match=re.escape(str(tmp_path)) + ".* no run"):
        fl_crypt.report(tmp_path)
    assert not list(tmp_path.iterdir())


def test_report_reads_format_1_run(tmp_path):
    run_directory = shutil.copytree(FIXTURES / "format-1/run", tmp_path / "run")
    assert "Encrypted accuracy" in fl_crypt.report(run_directory).read_text()


def test_report_labels_validation_metrics_of_format_1(tmp_path, capsys):
    """Format 1 records the split only in its config."""
    sweep_directory = shutil.copytree(FIXTURES / "format-1-sweep", tmp_path / "sweep")
    for path in sweep_directory.glob("*/config.yaml"):
        path.write_text(path.read_text().replace(".Digits\n", ".Digits\n    evaluate: val\n"))

    for directory in (sweep_directory, sweep_directory / "0"):
        paths = [fl_crypt.report(directory)]
        paths += [*directory.glob("report/figures/*.svg"), *directory.glob("report/*.md")]
        text = " ".join(path.read_text() for path in paths)
        assert "validation accuracy" in text
        assert "validation images" in text
        assert not re.search(r"[ >]test[ <]", text)
    for name in ("summary", "report/table", "0/report/rounds", "0/report/metrics"):
        assert read_csv_rows(sweep_directory / f"{name}.csv")[0]["split"] == "validation"

    cli.handle_resume(str(sweep_directory / "0"), [])
    assert "validation images" in capsys.readouterr().out.splitlines()[0]
