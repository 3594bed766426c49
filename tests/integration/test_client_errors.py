"""A client's exception reaches the server and the shareable files only as an error code."""

import pytest
from faulty_modes import PATIENT_FILE
from flwr.app import Error, Message, RecordDict
from helpers import write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from sites import ALL_IMAGES_OVERRIDES, run_sites
from tampering import is_train_request, run_with_tampering

import fl_crypt
from fl_crypt.jobs import grid
from fl_crypt.jobs.compose import compose_config
from fl_crypt.jobs.sweep import run_sweep
from fl_crypt.protocol.error_replies import get_error_message
from fl_crypt.protocol.messages import ProtocolError, TrainReply
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError, RunError

ONE_ROUND_OVERRIDES = ["federation.rounds=1", "encryption=none", "train.head_start=false"]


def read_shareable_text(directory):
    paths = [
        path for path in directory.rglob("*") if "private" not in path.relative_to(directory).parts
    ]
    return "".join(path.read_text(errors="replace") for path in paths if path.is_file())


def write_corrupt_data(directory):
    write_class_directories(directory, {"normal": 10, "tumour": 10})
    (directory / "tumour/DOE_JANE_1961-03-04.png").write_bytes(b"not an image")
    return directory


def test_error_code_messages_are_distinct():
    assert len({code.message for code in ErrorCode}) == len(ErrorCode)


@given(st.integers(0, 300), st.text())
def test_error_message_ignores_reason(code, reason):
    assert get_error_message(Error(code, reason)) == get_error_message(Error(code))


def test_corrupt_file_is_named_only_in_site_log(runner, capsys):
    intact_path = write_class_directories(runner.directory / "intact", {"normal": 10, "tumour": 10})
    corrupt_path = write_corrupt_data(runner.directory / "corrupt")

    with pytest.raises(RunError) as raised:
        run_sites(runner, [intact_path, corrupt_path])

    assert str(raised.value) == f"client 1 could not join: {ErrorCode.DATA_UNREADABLE.message}"
    assert runner.read_results()["error"] == str(raised.value)
    assert "DOE_JANE" not in read_shareable_text(runner.last_directory)
    assert "tumour/DOE_JANE_1961-03-04.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "expected_code"),
    [
        ("value", ErrorCode.UNEXPECTED_EXCEPTION),
        ("exit", ErrorCode.UNEXPECTED_EXCEPTION),
        ("memory", ErrorCode.OUT_OF_MEMORY),
        ("cuda", ErrorCode.OUT_OF_MEMORY),
        ("disk", ErrorCode.DISK_FULL),
    ],
)
def test_local_exception_is_shown_but_not_shared(runner, capsys, kind, expected_code):
    raising_mode = ["client._target_=faulty_modes.RaisingMode", f"+client.kind={kind}"]

    results = runner.run(*ONE_ROUND_OVERRIDES, *raising_mode)

    assert [fault["reason"] for fault in results["faults"]] == [expected_code.message]
    assert "DOE_JANE" not in read_shareable_text(runner.last_directory)
    assert PATIENT_FILE in (runner.last_directory / "private/clients/0/errors.log").read_text()
    assert PATIENT_FILE in capsys.readouterr().err


def test_resume_does_not_print_earlier_exceptions(runner, capsys):
    runner.run(*ONE_ROUND_OVERRIDES)
    log_path = runner.last_directory / "private/clients/0/errors.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_path.write_text(PATIENT_FILE)

    fl_crypt.resume(runner.last_directory, ["federation.rounds=2"])

    assert PATIENT_FILE not in capsys.readouterr().err


def test_sweep_records_no_file_name(runner, capsys):
    data_path = write_corrupt_data(runner.directory / "data")

    with pytest.raises(RunError, match="2 of 2 jobs failed"):
        run_sweep(
            runner.build_overrides(*ALL_IMAGES_OVERRIDES, f"data.path={data_path}", "seed=0,1")
        )

    assert "data cannot be read" in (runner.last_directory / "jobs.csv").read_text()
    assert "DOE_JANE" not in read_shareable_text(runner.last_directory)
    assert "DOE_JANE" in capsys.readouterr().err


def test_sweep_plan_records_no_file_name(runner):
    """`partition=site` reads the table before any job starts, to count the clients."""
    data_path = write_class_directories(runner.directory / "data", {"images": 2})
    rows = ["image,label,site", "images/0.png,a,Bern", "images/0.png,DOE_JANE,Bern"]
    (data_path / "labels.csv").write_text("\n".join(rows))
    overrides = ["data=table", f"data.path={data_path}", "partition=site", "model.image_size=8"]
    with pytest.raises(InputError, match="DOE_JANE"):
        compose_config(overrides)

    (job,) = grid.create_jobs(
        grid.compose_combinations(overrides, None), runner.directory / "sweep"
    )

    assert job.error == ErrorCode.DATA_UNREADABLE.message


def test_server_drops_text_of_fatal_error(runner):
    def reject_training(client_id, request, reply):
        if is_train_request(request):
            return Message(Error(100, PATIENT_FILE), reply_to=request)
        return reply

    with pytest.raises(InputError) as raised:
        run_with_tampering(runner, *ONE_ROUND_OVERRIDES, tamper=reject_training)

    assert str(raised.value) == f"client 0 cannot take part: {ErrorCode.REJECTED.message}"


def test_train_reply_rejects_free_text_without_repeating_it():
    reply = TrainReply.model_construct(machine=PATIENT_FILE, state=None)

    with pytest.raises(ProtocolError, match=r"TrainReply\.machine is invalid") as raised:
        TrainReply.from_records(RecordDict(reply.to_records()))

    assert "DOE_JANE" not in str(raised.value)
