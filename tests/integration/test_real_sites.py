"""Real SuperNodes with their own data: what they transmit, modified files, and restarts."""

import base64
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from auth_checks import build_remote_overrides
from faulty_modes import PATIENT_FILE, modify_data_files
from helpers import SUPPORT_DIRECTORY, wait_until, write_split_key
from PIL import Image

import fl_crypt
from fl_crypt.protocol.error_replies import MESSAGE_LOST
from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.loopback import LoopbackSuperLink, start_supernode
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.system.error_codes import ErrorCode

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 240
# Our SuperLink, which appends every decrypted request to a file. Only the submitter and the
# ServerApp have tokens for the two excluded APIs.
RECORDING_SUPERLINK_SOURCE = """
import runpy, uvicorn

def run_recording(app, run=uvicorn.run, **options):
    async def recording_app(scope, receive, send):
        if scope["type"] != "http" or scope["path"].startswith(("/v1/control/", "/v1/runtime/")):
            return await app(scope, receive, send)
        parts = [repr([scope["raw_path"], scope["query_string"], scope["headers"]]).encode()]

        async def recording_receive():
            event = await receive()
            parts.append(event.get("body", b""))
            if not event.get("more_body"):
                with open("recording", "ab") as file:
                    file.write(b"".join(parts))
            return event

        await app(scope, recording_receive, send)

    run(recording_app, **options)

uvicorn.run = run_recording
runpy.run_module("fl_crypt.runtimes.flower.superlink", run_name="__main__")
"""
SITE_OVERRIDES = [
    "data=folder",
    "data.train_size=null",
    "data.test_size=null",
    "federation.secure=false",
    "federation.rounds=1",
    "train.head_start=false",
]
DP_OVERRIDES = ["privacy=dp_sgd", "train.mode=head", "data.source.classes=[normal,tumour]"]
ALLOWED_MODES = ("RaisingMode", "LeakingMode", "BlockingMode")
SITE_NAME = "st_elsewhere"
PRIVATE_TEXTS = [SITE_NAME, "DOE_JANE", "1961-03-04", "patient04", ".png", str(SUPPORT_DIRECTORY)]


def write_patient_images(directory):
    shutil.rmtree(directory, ignore_errors=True)
    rng = np.random.default_rng(0)
    for patient_id in range(400, 440):
        class_name = ("normal", "tumour")[patient_id % 2]
        patient_directory = directory / class_name / f"patient{patient_id:04}"
        patient_directory.mkdir(parents=True)
        pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(patient_directory / "DOE_JANE_1961-03-04.png")


def corrupt_patient_image(directory):
    (directory / PATIENT_FILE).write_bytes(b"not an image")


def list_encodings(text):
    raw = text.encode()
    # Base64 depends on the alignment, and its last characters on the bytes that follow.
    base64_forms = [base64.b64encode(raw[offset:])[:-4] for offset in range(3)]
    return [raw, raw.hex().encode(), *(form for form in base64_forms if len(form) >= 8)]


def find_private_texts(data):
    """Return those of `PRIVATE_TEXTS` that `data` contains as text, in hex or in base64."""
    return [text for text in PRIVATE_TEXTS if any(form in data for form in list_encodings(text))]


@contextmanager
def start_federation(directory, site_count):
    """Yield the overrides, paths and restart function of a federation that records its traffic."""
    site_directories = [directory / f"{SITE_NAME}{index}" for index in range(site_count)]
    with Workspace() as workspace:
        program = [sys.executable, "-c", RECORDING_SUPERLINK_SOURCE]
        connection = LoopbackSuperLink(
            workspace, None, TIMEOUT_SECONDS, simulation=False, program=program
        ).connect()
        private_key_paths = []
        for site_directory in site_directories:
            write_patient_images(site_directory / "images")
            write_split_key(site_directory / "keystore")
            private_key_path, public_key_path = credentials.write_node_key(site_directory)
            connection.register_node(public_key_path)
            private_key_paths.append(private_key_path)

        def start_site(client_id):
            site_directory = site_directories[client_id]
            node_config = {
                "partition-id": client_id,
                "data-path": str(site_directory / "images"),
                "keystore": str(site_directory / "keystore"),
                "code-dir": str(SUPPORT_DIRECTORY),
                "allow": ",".join(f"faulty_modes.{name}" for name in ALLOWED_MODES),
            }
            supernode = start_supernode(
                workspace, connection, site_directory, private_key_paths[client_id], node_config
            )
            supernode.wait_until_ready(TIMEOUT_SECONDS)

        for client_id in range(site_count):
            start_site(client_id)
        _, _, port = connection.address.partition(":")
        yield SimpleNamespace(
            overrides=[
                *build_remote_overrides(workspace.directory, port),
                *SITE_OVERRIDES,
                f"federation.clients={site_count}",
            ],
            data_paths=[path / "images" for path in site_directories],
            log_paths=[
                workspace.directory / f"SuperNode {path.name}.log" for path in site_directories
            ],
            recording_path=workspace.directory / "recording",
            start_site=start_site,
        )


@pytest.fixture(scope="module")
def shared_federation(tmp_path_factory):
    with start_federation(tmp_path_factory.mktemp("sites"), site_count=1) as federation:
        yield federation


@pytest.fixture
def federation(shared_federation):
    """One site with intact data, and an empty recording."""
    write_patient_images(shared_federation.data_paths[0])
    shared_federation.recording_path.write_bytes(b"")
    return shared_federation


@pytest.mark.parametrize("overrides", [[], DP_OVERRIDES], ids=["plain", "dp"])
def test_site_sends_no_private_text_in_finished_run(runner, federation, overrides):
    results = runner.run(*federation.overrides, *overrides)

    recording = federation.recording_path.read_bytes()
    assert b"tumour" in recording
    assert results["clients"][0]["key_id"].encode() in recording
    assert find_private_texts(recording) == []


@pytest.mark.parametrize(
    ("overrides", "damage_data", "expected_code", "expected_log_text"),
    [
        ([], corrupt_patient_image, ErrorCode.DATA_UNREADABLE, "DOE_JANE"),
        (DP_OVERRIDES, corrupt_patient_image, ErrorCode.DATA_UNREADABLE, "DOE_JANE"),
        ([], shutil.rmtree, ErrorCode.DATA_NOT_FOUND, f"{SITE_NAME}0/images"),
        (
            ["client._target_=faulty_modes.RaisingMode"],
            None,
            ErrorCode.UNEXPECTED_EXCEPTION,
            f"ValueError: {PATIENT_FILE}",
        ),
        (
            ["client._target_=plugins.NoOpMode"],
            None,
            ErrorCode.CLASS_NOT_ALLOWED,
            "plugins.NoOpMode",
        ),
    ],
    ids=["corrupt-file", "corrupt-file-dp", "missing-directory", "exception", "policy"],
)
def test_site_sends_only_error_code_on_failure(
    runner, federation, overrides, damage_data, expected_code, expected_log_text
):
    if damage_data:
        damage_data(federation.data_paths[0])
    log_path = federation.log_paths[0]
    log_offset = log_path.stat().st_size

    with pytest.raises(fl_crypt.FlCryptError) as raised:
        runner.run(*federation.overrides, *overrides)

    recording = federation.recording_path.read_bytes()
    assert expected_code.name.encode() in recording
    assert find_private_texts(recording) == []
    assert str(raised.value).endswith(expected_code.message)
    assert expected_log_text.encode() in log_path.read_bytes()[log_offset:]


def test_recorder_detects_leak_that_server_does_not_store(runner, federation):
    with pytest.raises(fl_crypt.FlCryptError) as raised:
        runner.run(*federation.overrides, "client._target_=faulty_modes.LeakingMode")

    leaked_texts = find_private_texts(federation.recording_path.read_bytes())
    assert leaked_texts == ["DOE_JANE", "1961-03-04", "patient04", ".png"]
    assert "DOE_JANE" not in str(raised.value)
    assert "DOE_JANE" not in (runner.last_directory / "results.json").read_text()


def test_restarted_site_loses_one_message_and_keeps_its_data(runner):
    """Site 0 blocks the server while site 1 restarts with modified files."""
    with start_federation(runner.directory, 2) as federation, ThreadPoolExecutor(1) as executor:
        overrides = runner.build_overrides(
            *federation.overrides,
            "client._target_=faulty_modes.BlockingMode",
            f"+client.directory={runner.directory}",
            "federation.rounds=2",
            "federation.reply_timeout=400",
            "encryption=none",
        )
        run_log_path = runner.last_directory / "run.log"
        future = executor.submit(fl_crypt.run, overrides)
        try:
            pid_path = runner.directory / "1.pid"
            worker_pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
            supernode = psutil.Process(worker_pid).parent()
            supernode.send_signal(signal.SIGTERM)
            supernode.wait(120)
            modify_data_files(federation.data_paths[1])
            federation.start_site(1)
            wait_until(lambda: "SuperNode ID" in federation.log_paths[1].read_text())
            wait_until(lambda: "Client 1 disconnected" in run_log_path.read_text(), timeout=60)
        finally:
            (runner.directory / "release").touch()
        results = future.result()

    assert results["faults"] == [{"client": 1, "step": "vit round 1", "reason": MESSAGE_LOST}]
    assert [entry["clients"] for entry in results["rounds"]] == [[0], [0, 1]]
    trained_count = int((runner.directory / "1.count").read_text())
    assert trained_count == results["clients"][1]["train_examples"]
    evaluated_count = sum(count for *_, count in results["confusion"]["vit"])
    assert evaluated_count == sum(client["test_examples"] for client in results["clients"])
