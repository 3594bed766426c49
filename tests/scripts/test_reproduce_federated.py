import sys

import pytest
from helpers import REPOSITORY_ROOT, build_tiny_overrides, write_parquet

SCRIPT_COMMAND = (sys.executable, REPOSITORY_ROOT / "scripts/reproduce/federated.py")


@pytest.mark.slow
def test_script_prints_accuracies_and_differences_from_paper(runner):
    write_parquet(runner.directory / "data", [0, 1, 2] * 32, [0, 1, 2] * 14)
    arguments = ["table", "--cifar10", "data", "--cifar100", "data"]
    arguments += build_tiny_overrides("data.source.label_column=label", "federation.rounds=1")

    exit_code, output = runner.run_command(*arguments, command=SCRIPT_COMMAND)

    assert exit_code == 0, output
    federated = runner.read_results(runner.directory / "table/cifar100-federated")
    centralised = runner.read_results(runner.directory / "table/cifar100-centralised")
    assert (len(federated["clients"]), len(centralised["clients"])) == (2, 1)
    expected_row = [
        "cifar100",
        f"{federated['final']['encrypted_accuracy']:.1%}",
        f"{centralised['final']['plain_accuracy']:.1%}",
        "85.1%",
        "85.1%",
    ]
    assert expected_row in map(str.split, output.splitlines())
    assert "federation.rounds=1" in output
    assert "96 train images" in output
    assert "train.batch_size" not in output

    exit_code, second_output = runner.run_command(*arguments, command=SCRIPT_COMMAND)

    assert exit_code == 0, second_output
    assert "Starting" in output
    assert "Starting" not in second_output
