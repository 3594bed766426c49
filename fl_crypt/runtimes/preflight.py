"""Validation of the data, the device and the models, before a local runtime starts its clients."""

from collections.abc import Iterator
from contextlib import contextmanager

from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.overview import log_overview
from fl_crypt.data.pins import DataPins
from fl_crypt.data.shards import load_shards
from fl_crypt.protocol.messages import get_task
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.manifest import generate_token
from fl_crypt.runs.results import get_round_entries
from fl_crypt.runs.store import StoredRun
from fl_crypt.runs.training_index import TrainingIndex
from fl_crypt.system import environment


@contextmanager
def pin_run_data(run: StoredRun) -> Iterator[None]:
    """Read `run`'s pinned data within the block, and accept the pins if the block succeeds."""
    pins = DataPins(run.id, generate_token(), is_starting=True, reuse_accepted=run.reuses_data)
    with pins.activate():
        yield
    pins.accept()


def prepare_shards(config: Config) -> list[Dataset]:
    """Decode the data once for all clients, log an overview, and return each client's shard."""
    run = StoredRun(RunDirectory(str(config.output_dir)))
    with pin_run_data(run):
        shards = load_shards(config)
    log_overview(config, shards)
    if not get_round_entries(run.results):  # the data cannot change after the first round
        TrainingIndex.from_shards(shards).write(run.directory.path)
    return shards


def prepare_models(config: Config, shard: Dataset) -> int:
    """Validate the device, then download and validate the models.

    This imports torch, which takes seconds, so call it after `prepare_shards`.

    Args:
        config: The run's config.
        shard: Any client's shard, for the classes and the image shape.

    Returns:
        The size of the parameters of all stages, in bytes.
    """
    with environment.pause_gc():
        from fl_crypt.methods.factory import build_components
        from fl_crypt.models.device import select_hardware

    select_hardware(config.device, config.train)
    models = build_components(config, get_task(shard)).models
    return sum(parameter.nbytes for parameter in models.parameters())
