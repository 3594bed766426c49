"""The checkpoint: every stage's weights and strategy state, in one file that a commit replaces.

The arrays are the tensors of a safetensors file, and their nesting is JSON in its metadata.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord

from fl_crypt.protocol.arrays import Weights, view_as_numpy
from fl_crypt.runs.directory import CHECKPOINT_FILE, validate_format
from fl_crypt.runs.results import RUN_FORMAT
from fl_crypt.runs.store import StoredRun, get_recovery_hint
from fl_crypt.system.errors import InputError, RunError, describe_error

_METADATA_KEY = "fl_crypt"

_Arrays = dict[str, np.ndarray]


@dataclass
class StageState:
    """The server's state in one stage.

    Attributes:
        weights: The global weights after the latest round.
        strategy: The strategy's `ServerRound.state`.
        best_weights: The weights of the best round, if that is an earlier one.
    """

    weights: Weights
    strategy: dict[str, Any] = field(default_factory=dict)
    best_weights: Weights | None = None


def get_current_weights(run: StoredRun, stage: str, state: StageState) -> Weights:
    """Return the latest weights in `state` or, once `stage` has ended, its selected round's."""
    progress = run.manifest.stages.get(stage)
    if progress and progress.uses_earlier_round:
        assert state.best_weights
        return state.best_weights
    return state.weights


def compute_model_sha256(stage_weights: Iterable[Weights]) -> str:
    """Return the hash of all stages' transmitted weights. It excludes frozen weights."""
    digest = hashlib.sha256()
    for weights in stage_weights:
        digest.update(weights.parameters.data)
        digest.update(weights.buffers.data)
    return digest.hexdigest()


def save_checkpoint(run: StoredRun, states: dict[str, StageState]) -> None:
    """Stage a checkpoint of `states`, by stage name, for the next commit of `run`.

    Raises:
        RunError: A strategy's state has an unsupported type, or the file cannot be written.
    """
    arrays: _Arrays = {}
    stages = {name: _encode_stage(state, arrays) for name, state in states.items()}
    metadata = json.dumps({"format": RUN_FORMAT, "run_id": run.id, "stages": stages})
    try:
        with run.stage_file(CHECKPOINT_FILE) as staged_path:
            safetensors.numpy.save_file(arrays, staged_path, {_METADATA_KEY: metadata})
    except (OSError, safetensors.SafetensorError) as error:
        path = run.directory.path / CHECKPOINT_FILE
        raise RunError(f"could not write {path}; any earlier one is intact: {error}") from error


def load_checkpoint(run: StoredRun) -> dict[str, StageState]:
    """Return the stored states by stage name. The dict is empty before the first round.

    Raises:
        InputError: The checkpoint is missing, damaged or another run's.
    """
    if CHECKPOINT_FILE not in run.manifest.files:
        return {}
    path = run.verify_file(CHECKPOINT_FILE)
    hint = get_recovery_hint(CHECKPOINT_FILE)
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = json.loads(file.metadata()[_METADATA_KEY])
        validate_format(metadata["format"], path)
        arrays = safetensors.numpy.load_file(path)
        states = {name: _decode_stage(stage, arrays) for name, stage in metadata["stages"].items()}
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {describe_error(error)}; {hint}") from error

    expected_sha256 = run.results["model_sha256"]
    if metadata["format"] == 1 and expected_sha256:  # format 1 has no other checksum
        actual_sha256 = compute_model_sha256(state.weights for state in states.values())
        if actual_sha256 != expected_sha256:
            raise InputError(f"{path} does not hold the run's final model; {hint}")
    return states


def _encode_stage(state: StageState, arrays: _Arrays) -> dict[str, Any]:
    def encode_weights(weights: Weights | None) -> Any:
        return _encode_value([weights.parameters, weights.buffers], arrays) if weights else None

    return {
        "weights": encode_weights(state.weights),
        "best_weights": encode_weights(state.best_weights),
        "strategy": _encode_value(state.strategy, arrays),
    }


def _decode_stage(stage: dict[str, Any], arrays: _Arrays) -> StageState:
    best_weights = stage.get("best_weights")
    return StageState(
        weights=Weights(*_decode_value(stage["weights"], arrays)),
        strategy=_decode_value(stage["strategy"], arrays),
        best_weights=Weights(*_decode_value(best_weights, arrays)) if best_weights else None,
    )


def _encode_value(value: Any, arrays: _Arrays) -> dict[str, Any]:
    """Return a tagged JSON node for a nested `value`, and add its arrays to `arrays`."""
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # NumPy has no such dtype
            raise RunError("the strategy's state holds a bfloat16 tensor, which cannot be saved")
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        array_name = str(len(arrays))
        arrays[array_name] = np.asarray(value, order="C")
        return {"array": array_name}
    if isinstance(value, ArrayRecord):
        nodes = {name: _encode_value(view_as_numpy(array), arrays) for name, array in value.items()}
        return {"record": nodes}
    if isinstance(value, dict):  # as pairs, because JSON would turn its keys into strings
        return {"dict": [[key, _encode_value(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list):
        return {"list": [_encode_value(item, arrays) for item in value]}
    if isinstance(value, np.generic):
        return {"value": value.item()}
    if value is None or isinstance(value, bool | int | float | str):
        return {"value": value}
    raise RunError(f"the strategy's state holds a {type(value).__name__}, which cannot be saved")


def _decode_value(node: dict[str, Any], arrays: _Arrays) -> Any:
    match node:
        case {"array": array_name}:
            return arrays[array_name]
        case {"record": nodes}:
            return ArrayRecord(
                {name: Array(_decode_value(item, arrays)) for name, item in nodes.items()}
            )
        case {"dict": pairs}:
            return {key: _decode_value(item, arrays) for key, item in pairs}
        case {"list": items}:
            return [_decode_value(item, arrays) for item in items]
    return node["value"]
