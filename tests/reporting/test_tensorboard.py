import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

from fl_crypt.reporting.tensorboard import RoundEventWriter, write_events


def build_results(*accuracies, **fields):
    common = {"stage": "vit", "train_loss": None, "seconds": 1.0, "clients": [0], **fields}
    return {
        "rounds": [
            common | {"round": round_number, "accuracy": accuracy}
            for round_number, accuracy in enumerate(accuracies)
        ]
    }


def open_reader(directory):
    return EventAccumulator(str(directory))


def read_accuracies(reader):
    events = reader.Reload().Tensors("vit/accuracy")
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in events]


def test_writer_appends_each_evaluated_round_once(tmp_path):
    writer = RoundEventWriter(tmp_path)
    writer.write_new_rounds(build_results(0.25, None))
    live_reader = open_reader(tmp_path)
    assert read_accuracies(live_reader) == [(0, 0.25)]

    (path,) = tmp_path.iterdir()
    with path.open("rb") as open_file:
        open_file.read()
        for _ in range(2):
            writer.write_new_rounds(build_results(0.25, 0.5))
        assert open_file.read()
    assert read_accuracies(live_reader) == [(0, 0.25), (1, 0.5)]


@pytest.mark.parametrize("is_same_writer", [True, False])
def test_writer_purges_rounds_that_changed(tmp_path, is_same_writer):
    writer = RoundEventWriter(tmp_path)
    writer.write_new_rounds(build_results(0.25, 0.5))
    live_reader = open_reader(tmp_path)
    assert read_accuracies(live_reader) == [(0, 0.25), (1, 0.5)]

    if not is_same_writer:
        writer = RoundEventWriter(tmp_path)
    writer.write_new_rounds(build_results(0.125))
    assert read_accuracies(live_reader) == [(0, 0.125)]

    for last_accuracy in (0.5, 0.75):
        writer.write_new_rounds(build_results(0.125, last_accuracy))
    for reader in (live_reader, open_reader(tmp_path)):
        assert read_accuracies(reader) == [(0, 0.125), (1, 0.75)]


def test_writer_serialises_only_new_rounds(tmp_path, monkeypatch):
    writer = RoundEventWriter(tmp_path)
    writer.write_new_rounds(build_results(*[0.5] * 50))
    records = []
    monkeypatch.setattr(RecordWriter, "write", lambda _, record: records.append(record))

    writer.write_new_rounds(build_results(*[0.5] * 51))

    (event,) = map(Event.FromString, records)
    assert (event.step, event.wall_time) == (50, 51.0)


def test_writer_continues_after_concurrent_report(tmp_path):
    writer = RoundEventWriter(tmp_path)
    writer.write_new_rounds(build_results(0.25, 0.5))
    write_events(build_results(0.25), tmp_path)
    writer.write_new_rounds(build_results(0.25, 0.5, 0.75))
    assert read_accuracies(open_reader(tmp_path)) == [(0, 0.25), (1, 0.5), (2, 0.75)]


def test_write_events_reuses_current_file(tmp_path):
    writer = RoundEventWriter(tmp_path)
    writer.write_new_rounds(build_results(0.25))
    writer.write_new_rounds(build_results(0.25, None, 0.5))
    write_events(build_results(0.25, None, 0.5), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["events.out.tfevents.000000.fl-crypt"]


@pytest.mark.parametrize("last_accuracy", [0.5, 0.75])
def test_write_events_supersedes_truncated_file(tmp_path, last_accuracy):
    path = write_events(build_results(0.25, 0.5), tmp_path)
    path.write_bytes(path.read_bytes()[:-3])
    write_events(build_results(0.25, last_accuracy), tmp_path)
    assert read_accuracies(open_reader(tmp_path)) == [(0, 0.25), (1, last_accuracy)]


def test_write_events_supersedes_file_without_start_events(tmp_path):
    """Stored runs have such a file."""
    round_event = Event(step=5)
    round_event.summary.value.add(tag="vit/accuracy", simple_value=0.5)
    with (tmp_path / "events.out.tfevents.0.fl-crypt").open("wb") as file:
        for event in (Event(file_version="brain.Event:2"), round_event):
            RecordWriter(file).write(event.SerializeToString())

    write_events(build_results(0.25), tmp_path)

    assert read_accuracies(open_reader(tmp_path)) == [(0, 0.25)]


def test_write_events_prefixes_validation_metrics(tmp_path):
    write_events(build_results(0.25, split="validation", macro_auc=0.5), tmp_path)
    assert set(open_reader(tmp_path).Reload().Tags()["tensors"]) == {
        "vit/validation_accuracy",
        "vit/validation_macro_auc",
        "vit/seconds",
        "vit/clients",
    }


def test_import_loads_no_heavy_library():
    """The server imports these modules even with `report=false`."""
    program = (
        "import sys, fl_crypt.reporting.tensorboard, fl_crypt.reporting.csv_export,"
        " fl_crypt.reporting.console; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"matplotlib", "tensorboard", "scipy", "torch"} & set(modules)
