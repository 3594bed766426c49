"""Loading a finished run's plaintext models and data, for the commands that use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.shards import get_decoded_directory, load_shards, sample_subset
from fl_crypt.keys.keystore import Keystore, get_client_party
from fl_crypt.models.adapters import hash_frozen_weights, merge_adapters
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware, configure_process, select_hardware
from fl_crypt.models.factory import load_saved_weights
from fl_crypt.models.flat import load_flat_state
from fl_crypt.modes import VIT, build_models, load_mode, load_state_entries
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.messages import Task
from fl_crypt.runs.checkpoint import get_current_weights, load_checkpoint
from fl_crypt.runs.client_state import ClientStateStore
from fl_crypt.runs.directory import MODEL_DIRECTORY, RunDirectory
from fl_crypt.runs.integrity import validate_shards
from fl_crypt.runs.model_source import MODEL_WEIGHTS_FILE, verify_saved_model
from fl_crypt.runs.results import Results
from fl_crypt.runs.store import StoredRun, get_recovery_hint
from fl_crypt.system.errors import InputError

_MERGE_TOLERANCE = 1e-6  # merging adapters rounds differently on another processor


class TrainedRun:
    """A finished run. Its models and data are loaded on first use, and verified.

    Args:
        directory: The run's directory. Use `open_run` to change the run.

    Raises:
        InputError: The run is damaged or not finished.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.stored = StoredRun(directory)
        if not self.stored.is_finished:
            raise InputError(f"the run in {directory.path} is not finished; resume it first")
        self.config = self.stored.relocated_config
        self.results = self.stored.results_dict
        self.task = Task.model_validate(self.results)
        self.mode = load_mode(self.config)

    @cached_property
    def models(self) -> nn.ModuleDict:
        """Every stage's global model, on the run's device."""
        return self.load_models().to(self.hardware.device)

    @cached_property
    def hardware(self) -> Hardware:
        """The device and the precision that the run's config selects."""
        hardware = select_hardware(self.config.device, self.config.train)
        configure_process(hardware)
        return hardware

    @cached_property
    def shards(self) -> list[Dataset]:
        """Each client's images, verified against the run's fingerprints."""
        if self.results.get("personal"):
            raise InputError(
                "this run's clients use personal models, and this command studies one shared model"
            )
        shards = load_shards(self.config)
        validate_shards(self.stored, shards)
        return shards

    @cached_property
    def data(self) -> Dataset:
        """The images of all clients, shuffled."""
        _ = self.shards  # verifies the data
        return sample_subset(Dataset.read(get_decoded_directory(self.config)), self.config)

    def create_classifiers(self) -> dict[str, Classifier]:
        """Return each stage's model with its preprocessing, by the stage's name."""
        return {
            stage: self.mode.classifier(stage, self.models, self.hardware) for stage in self.models
        }

    def add_results(self, fields: Results) -> None:
        """Commit more top-level `fields` to results.json. The report is not rebuilt."""
        self.results.update(fields)
        self.stored.commit()

    def load_models(self, *, only_vit: bool = False) -> nn.ModuleDict:
        """Return new copies of the global models, frozen, on the CPU, with any adapters merged.

        Args:
            only_vit: Whether to leave the later stages' models without their trained weights.
        """
        configure_process(select_hardware("cpu", self.config.train))
        model_directory = verify_saved_model(self.stored)
        model_name = f"{LOCAL_MODEL_PREFIX}{model_directory}"
        model_config = replace(self.config.model, name=model_name, image_size=None, options={})
        config = replace(self.config, model=model_config)
        models = build_models(load_mode(config), config, self.task, merged=True)
        load_saved_weights(models[VIT], model_directory)
        if not only_vit:
            weights_by_stage = self._load_checkpoint_weights()
            for stage in list(models)[1:]:
                weights = weights_by_stage[stage]
                load_flat_state(models[stage], weights.parameters, weights.buffers)
        has_checksum = self.stored.manifest.files[MODEL_WEIGHTS_FILE] is not None
        if not has_checksum and not self._matches_checkpoint(models[VIT], config):  # format 1
            hint = get_recovery_hint(MODEL_DIRECTORY)
            raise InputError(f"{model_directory} does not hold the run's model; {hint}")
        return models.requires_grad_(False)

    def load_personalized_models(self, client_id: int) -> nn.ModuleDict:
        """Return the models as `load_models(only_vit=True)` does, with a client's personalised ViT.

        Raises:
            InputError: The client's state is lost, or the base model of its adapters has changed.
        """
        models = self.load_models(only_vit=True)
        entries = self._load_personalized_entries(client_id)
        has_own_adapters = not entries.keys() <= models[VIT].state_dict().keys()
        if has_own_adapters:
            models[VIT] = self._load_unmerged_vit(self.config)
            if hash_frozen_weights(models[VIT]) != self.results.get("fixed_sha256"):
                raise InputError(
                    f"model.name={self.config.model.name} no longer has the weights that the run"
                    " began with, and a personalised LoRA model needs them; restore it"
                )
        load_state_entries(models[VIT], entries)
        merge_adapters(models[VIT])
        return models.requires_grad_(False)

    def _matches_checkpoint(self, vit: nn.Module, saved_model_config: Config) -> bool:
        """Return whether `vit` has the checkpoint's weights."""
        has_frozen_weights = bool(self.results.get("fixed_sha256"))
        # The checkpoint omits frozen weights, so those come from the original model.
        expected_vit = self._load_unmerged_vit(
            self.config if has_frozen_weights else saved_model_config
        )
        merge_adapters(expected_vit)
        tolerance = _MERGE_TOLERANCE if has_frozen_weights else 0
        actual_state = vit.state_dict()
        return all(
            torch.allclose(actual_state[name], expected, rtol=0, atol=tolerance)
            for name, expected in expected_vit.state_dict().items()
        )

    def _load_personalized_entries(self, client_id: int) -> dict[str, np.ndarray]:
        progress = self.stored.manifest.stages[VIT]
        selected = progress.best if progress.best and progress.uses_earlier_round else progress
        checksum = selected.client_states.get(client_id)
        if not checksum:
            return {}  # the client was never sampled, so it uses the global model
        keystore = Keystore(self.config.keystore, get_client_party(client_id))
        local_store = ClientStateStore.from_run_directory(self.directory.path, client_id)
        site_store = ClientStateStore(keystore.directory / "runs" / self.stored.id)
        for store in (local_store, site_store):
            valid_checksums = store.list_valid_checksums()
            if checksum in valid_checksums:
                return store.load(VIT, checksum, retained_checksums=valid_checksums).personal
        raise InputError(
            f"client {client_id}'s personal model is not in {local_store.directory}, or is damaged."
            " Restore that directory; a site on another machine has it in its keystore, as"
            f" runs/{self.stored.id}"
        )

    def _load_checkpoint_weights(self) -> dict[str, Weights]:
        return {
            stage: get_current_weights(self.stored, stage, state)
            for stage, state in load_checkpoint(self.stored).items()
        }

    def _load_unmerged_vit(self, config: Config) -> nn.Module:
        """Return the ViT of `config` with the checkpoint's weights, and any adapters separate."""
        vit = build_models(load_mode(config), config, self.task)[VIT]
        weights = self._load_checkpoint_weights()[VIT]
        load_flat_state(vit, weights.parameters, weights.buffers)
        return vit


@contextmanager
def open_run(path: str | Path) -> Iterator[TrainedRun]:
    """Yield the finished run at `path`, with its models loaded, while holding its lock."""
    directory = RunDirectory(path)
    with directory.lock():
        run = TrainedRun(directory)
        _ = run.models  # rejects a damaged run before any work
        yield run
