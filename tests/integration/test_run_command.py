"""`fl-crypt run` in a real process: its output, exit codes and signal handling."""

import signal
import sys

import yaml
from helpers import build_sleeping_overrides, build_tiny_overrides, wait_for_exit, wait_until


def test_cfg_flag_prints_config_without_running(runner):
    exit_code, output = runner.run_command(
        "run", "seed=5", "--cfg", "job", "experiment=paper_cifar10"
    )

    assert exit_code == 0
    config = yaml.safe_load(output)
    assert config["seed"] == 5
    assert config["federation"]["rounds"] == 10
    assert not list(runner.directory.iterdir())


def test_run_prints_each_log_line_once_and_client_table(runner):
    exit_code, output = runner.run_command("run", *build_tiny_overrides())

    assert exit_code == 0, output
    (run_directory,) = runner.directory.glob("outputs/*")
    assert output.count("round 1/2") == 1
    assert (run_directory / "run.log").read_text().count("round 1/2") == 1
    for client in runner.read_results(run_directory)["clients"]:
        assert client["key_id"] in output
    file_names = {path.name for path in run_directory.iterdir()}
    assert file_names == {"config.yaml", "results.json", "run.log", "private", "sealed"}


def test_invalid_config_exits_2_with_one_line(runner):
    exit_code, output = runner.run_command("run", "federation.rounds=0")

    assert exit_code == 2
    assert output.count("\n") == 1


def test_client_exception_exits_1_with_cause(runner):
    overrides = runner.build_overrides("client._target_=plugins.CrashingMode")

    exit_code, output = runner.run_command("run", *overrides)

    assert exit_code == 1
    assert "ArithmeticError: client 1 crashed" in output
    assert "client 1: it raised an exception" in output.splitlines()[-1]


def test_sigint_exits_130_and_keeps_checkpoint(runner):
    flag_path = runner.directory / "flag"
    overrides = runner.build_overrides(*build_sleeping_overrides(flag_path, round_number=2))
    process = runner.start_command("run", *overrides)
    wait_until(flag_path.exists)

    process.send_signal(signal.SIGINT)

    exit_code, _ = wait_for_exit(process)
    assert exit_code == 130
    assert runner.read_results()["status"] == "interrupted"
    assert (runner.last_directory / "private/checkpoint.safetensors").exists()


def test_run_reports_module_that_shadows_clients_package(runner):
    (runner.directory / "clients.py").write_text("")
    (runner.directory / "study.py").write_text("import fl_crypt\nfl_crypt.run([])")

    exit_code, output = runner.run_command("study.py", command=[sys.executable])

    assert exit_code == 1
    assert f"{runner.directory}/clients.py hides fl-crypt's own `clients` package" in output
