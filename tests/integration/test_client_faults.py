"""A faulty client is excluded from one step, and the run fails only below its quorum."""

import numpy as np
import pytest
import ray.exceptions
from flwr.app import Array, ArrayRecord, Error, Message
from helpers import TinyRunner
from tampering import is_train_request, run_with_tampering

import fl_crypt
from fl_crypt.protocol.messages import QueryType
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import RunError

THREE_CLIENTS = "federation.clients=3"
ARRAYS_RECORD = "contribution/arrays"
SCALARS_RECORD = "contribution/numbers"


def transform_update(transform):
    def corrupt(content):
        update = content[ARRAYS_RECORD]["update"].numpy()
        content[ARRAYS_RECORD]["update"] = Array(transform(update))

    return corrupt


def set_example_count(example_count):
    def corrupt(content):
        content[SCALARS_RECORD]["examples"] = example_count

    return corrupt


def raise_os_error(content):
    raise OSError("input/output error")


def rename_arrays(content):
    content[ARRAYS_RECORD] = ArrayRecord([np.zeros(1)])


def truncate_update(content):
    content[ARRAYS_RECORD]["update"] = Array("f", (1,), "", b"x")


def remove_scalars(content):
    del content[SCALARS_RECORD]


def corrupt_train_replies(corrupt, client_ids):
    """Return a `tamper` that applies `corrupt` to the content of these clients' train replies."""

    def tamper(client_id, request, reply):
        if client_id in client_ids and is_train_request(request):
            corrupt(reply.content)
        return reply

    return tamper


CORRUPTION_BY_REASON = {
    "it raised an exception": raise_os_error,
    "NaN or infinity": transform_update(lambda update: np.append(update[1:], np.float32("nan"))),
    "or infinity": transform_update(lambda update: update + np.float32("inf")),
    "shape (1,)": transform_update(lambda update: update[:1]),
    "is float64": transform_update(lambda update: update.astype(np.float64)),
    "got ['0', ": rename_arrays,
    "unreadable": truncate_update,
    "count is -5": set_example_count(-5),
    "count is 0": set_example_count(0),
    "count is 1.5": set_example_count(1.5),
    "got ['buffers', 'update']": remove_scalars,
}


@pytest.fixture(scope="module")
def model_sha256_without_client_1(tmp_path_factory):
    runner = TinyRunner(tmp_path_factory.mktemp("reference"))
    tamper = corrupt_train_replies(raise_os_error, {1})
    return run_with_tampering(runner, THREE_CLIENTS, tamper=tamper)["model_sha256"]


@pytest.mark.parametrize("reason", CORRUPTION_BY_REASON)
def test_invalid_reply_is_excluded_and_recorded(runner, model_sha256_without_client_1, reason):
    tamper = corrupt_train_replies(CORRUPTION_BY_REASON[reason], {1})

    results = run_with_tampering(runner, THREE_CLIENTS, tamper=tamper)

    assert results["status"] == "finished"
    assert results["model_sha256"] == model_sha256_without_client_1
    assert [entry["clients"] for entry in results["rounds"]] == [[0, 2], [0, 2]]
    faults = [(fault["client"], fault["step"]) for fault in results["faults"]]
    assert faults == [(1, "vit round 1"), (1, "vit round 2")]
    assert reason in results["faults"][0]["reason"]
    assert (runner.last_directory / "run.log").read_text().count("Client 1 is excluded") == 2


@pytest.mark.parametrize("reason", ["it raised an exception", "count is 0"])
@pytest.mark.parametrize("client_ids", [{0, 1, 2}, {0, 2}])
def test_run_fails_below_quorum_with_client_error(runner, reason, client_ids):
    tamper = corrupt_train_replies(CORRUPTION_BY_REASON[reason], client_ids)

    with pytest.raises(RunError, match=f"needs valid replies from 2 of 3 .*{reason}"):
        run_with_tampering(runner, THREE_CLIENTS, tamper=tamper)

    results = runner.read_results()
    assert results["status"] == "failed"
    assert reason in results["error"]


def test_run_fails_if_training_diverges(runner):
    with pytest.raises(RunError, match="NaN or infinity"):
        runner.run("train.lr=1e30")


def test_unresponsive_client_is_excluded_after_reply_timeout(runner):
    class LossyGrid(InProcessGrid):
        def pull_messages(self, message_ids):
            request = self._pending_messages[message_ids[0]]
            is_lost = (
                is_train_request(request) and request.metadata.dst_node_id == self.get_node_ids()[0]
            )
            return [] if is_lost else super().pull_messages(message_ids)

    results = run_with_tampering(
        runner, THREE_CLIENTS, "federation.reply_timeout=0.2", grid=LossyGrid
    )

    faults = [(fault["client"], fault["reason"]) for fault in results["faults"]]
    assert faults == [(0, "no reply within federation.reply_timeout=0.2 s")] * 2


def test_run_fails_if_too_few_nodes_connect(runner):
    def create_grid_with_one_node(app, client_count):
        return InProcessGrid(app, 1)

    with pytest.raises(RunError, match="only 1 of 2 clients connected"):
        run_with_tampering(runner, "federation.connect_timeout=0.3", grid=create_grid_with_one_node)

    assert runner.read_results()["status"] == "failed"


def test_resume_repeats_only_failed_key_delivery(runner):
    def fail_key_delivery(client_id, request, reply):
        if client_id == 1 and request.metadata.message_type == QueryType.KEY_DELIVERY.message_type:
            return Message(Error(ErrorCode.DISK_FULL), reply_to=request)
        return reply

    with pytest.raises(RunError, match=r"no key reached client 1;.*its disk is full"):
        run_with_tampering(runner, THREE_CLIENTS, tamper=fail_key_delivery)
    failed = runner.read_results()
    assert failed["status"] == "failed"
    assert failed["clients"][1]["key_id"] is None

    resumed = fl_crypt.resume(runner.last_directory)

    assert resumed["status"] == "finished"
    assert resumed["model_sha256"] == failed["model_sha256"]
    assert resumed["clients"][0] == failed["clients"][0]
    assert resumed["clients"][2] == failed["clients"][2]
    assert resumed["clients"][1]["encrypted_accuracy"] == resumed["clients"][1]["plain_accuracy"]


def test_hook_exception_fails_run(runner):
    with pytest.raises(fl_crypt.FlCryptError, match="LookupError: the hook failed"):
        runner.run("+hooks.bad._target_=plugins.FailingHook")

    assert runner.read_results()["status"] == "failed"


def test_dead_ray_worker_discards_round(runner):
    def report_dead_worker(client_id, request, reply):
        if client_id == 1 and is_train_request(request):
            error = ray.exceptions.ActorDiedError()
            reason = f"{type(error)}:<'{error}'>"  # the format of Flower's simulation engine
            return Message(Error(0, reason), reply_to=request)
        return reply

    expected = runner.run(THREE_CLIENTS)

    with pytest.raises(RunError, match="a Ray worker died"):
        run_with_tampering(runner, THREE_CLIENTS, tamper=report_dead_worker)

    assert runner.read_results()["rounds"] == []
    assert fl_crypt.resume(runner.last_directory)["model_sha256"] == expected["model_sha256"]


KRUM_OVERRIDES = [
    "strategy=krum",
    "federation.clients=5",
    "federation.quorum=0.1",
    "encryption=none",
]


def test_krum_lowers_default_byzantine_count_with_fewer_replies(runner):
    tamper = corrupt_train_replies(raise_os_error, {1, 3})

    results = run_with_tampering(runner, *KRUM_OVERRIDES, tamper=tamper)

    assert [entry["clients"] for entry in results["rounds"]] == [[0, 2, 4]] * 2
    log = (runner.last_directory / "run.log").read_text()
    assert "3 replies in round 2, Krum tolerates only 0" in log


@pytest.mark.parametrize(
    ("overrides", "faulty_ids", "message"),
    [
        ([], {1, 2, 3}, "num_malicious_nodes=0 needs 3 clients in a round, not 2"),
        (
            ["strategy.num_malicious_nodes=1"],
            {1},
            "num_malicious_nodes=1 needs 5 clients in a round, not 4",
        ),
    ],
)
def test_krum_fails_round_with_too_few_replies(runner, overrides, faulty_ids, message):
    tamper = corrupt_train_replies(raise_os_error, faulty_ids)

    with pytest.raises(RunError, match=message):
        run_with_tampering(runner, *KRUM_OVERRIDES, *overrides, tamper=tamper)

    assert runner.read_results()["rounds"] == []
