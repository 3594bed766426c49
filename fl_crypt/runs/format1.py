"""Reading a run of format 1. It has no id and no checksums, so its files are cross-checked.

The first command that changes such a run writes it in the current format. `migrations` has the
class paths and the defaults of its config.
"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors

from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import Config, config_from_dict
from fl_crypt.runs.manifest import Manifest, StageProgress
from fl_crypt.runs.migrations import migrate_config
from fl_crypt.runs.results import Results, create_results
from fl_crypt.system.errors import InputError, describe_error

# Format 1's paths. They stay fixed even if the current layout changes.
_CHECKPOINT_FILE = "private/checkpoint.safetensors"
_MODEL_DIRECTORY = "private/model"
_RECEIPTS_DIRECTORY = "private/receipts"


def parse_config(values: dict[str, Any], directory: Path) -> Config:
    """Return the config that describes, in the current schema, what the run in `directory` did."""
    config = config_from_dict(migrate_config(values, run_format=1))
    model = config.model
    # In format 1, an `img_size` in the model's saved arguments overrides model.image_size.
    model_args = model.options
    source_directory = Path(model.name.removeprefix(LOCAL_MODEL_PREFIX))
    for model_directory in (source_directory, directory / _MODEL_DIRECTORY):
        with suppress(OSError, ValueError, LookupError):
            timm_config = json.loads((model_directory / "config.json").read_bytes())
            model_args = timm_config["model_args"] | model_args
    image_size = model_args.get("img_size", model.image_size)
    if image_size not in (model.image_size, [model.image_size] * 2):
        return replace(config, model=replace(model, image_size=None))
    return config


def migrate_results(results: Results) -> None:
    """Add the adjacency relation of the epsilon to `results`, in place."""
    if isinstance(results.get("privacy"), dict):
        results["privacy"]["neighbours"] = "one client's updates replaced by zero"


def validate_results(results: Results | None, config: Config, directory: Path) -> Results:
    """Return the run's results, recovered from its checkpoint if results.json is missing.

    Args:
        results: The content of results.json, or None if it is missing.
        config: The run's config.
        directory: The run's directory.

    Raises:
        InputError: The results cannot be recovered, or do not match `config`.
    """
    if results is None:
        if (directory / _CHECKPOINT_FILE).exists():
            return _read_checkpoint_results(directory)
        if (directory / "sealed").exists() or not (directory / "private").exists():
            raise InputError(f"{directory / 'results.json'} is missing; restore it from a copy")
        return create_results()
    has_same_output_dir = results["output_dir"] in (None, config.output_dir)
    has_same_client_count = len(results["clients"]) in (0, config.federation.clients)
    if not (has_same_output_dir and has_same_client_count):
        raise InputError(
            f"results.json and config.yaml in {directory} belong to different runs, or one was"
            " edited; restore the one that has changed"
        )
    return results


def build_manifest(directory: Path, results: Results) -> Manifest:
    """Return a manifest without checksums for the run in `directory`.

    This also completes `results` in place, from the run's checkpoint and key delivery receipts.
    """
    if (directory / _CHECKPOINT_FILE).exists():
        _merge_checkpoint_rounds(results, directory)
    manifest = Manifest()
    round_counts = Counter(entry["stage"] for entry in results["rounds"])
    last_entries = {entry["stage"]: entry for entry in results["rounds"]}
    for stage, round_count in round_counts.items():
        is_evaluated = last_entries[stage]["accuracy"] is not None
        manifest.stages[stage] = StageProgress(
            rounds_done=round_count, scored=is_evaluated, ended=is_evaluated
        )
        manifest.files[_CHECKPOINT_FILE] = None
    if results["model_sha256"]:
        manifest.files[f"{_MODEL_DIRECTORY}/config.json"] = None
        manifest.files[f"{_MODEL_DIRECTORY}/model.safetensors"] = None
    for client in results["clients"]:
        _apply_receipt(client, directory / _RECEIPTS_DIRECTORY / str(results["model_sha256"]))
        if client["key_id"]:
            manifest.files["sealed/body.sealed"] = None
            manifest.files[f"sealed/client-{client['id']}.sealed"] = None
    return manifest


def _apply_receipt(client: dict[str, Any], receipts_directory: Path) -> None:
    """Complete a client's results from its receipt. Without one, it is issued a new key."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        receipt = json.loads((receipts_directory / f"{client['id']}.json").read_bytes())
        client["models"] = receipt["comparisons"]
        client["key_id"] = client["key_id"] or receipt["key_id"]


def _read_checkpoint_results(directory: Path) -> Results:
    path = directory / _CHECKPOINT_FILE
    try:
        with safetensors.safe_open(path, "np") as file:
            results = json.loads(file.metadata()["fl_crypt"])["results"]
        migrate_results(results)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or another run's: {describe_error(error)}; restore it from a copy"
        ) from None
    return results


def _merge_checkpoint_rounds(results: Results, directory: Path) -> None:
    """Add the round by which an unfinished run's checkpoint, written first, may be ahead."""
    stored_rounds = _index_rounds(results)
    checkpoint_rounds = _index_rounds(_read_checkpoint_results(directory))
    is_checkpoint_behind = bool(stored_rounds.keys() - checkpoint_rounds.keys())
    is_checkpoint_ahead = len(checkpoint_rounds) > len(stored_rounds)
    if is_checkpoint_behind or (is_checkpoint_ahead and results["status"] == "finished"):
        raise InputError(
            f"{directory / _CHECKPOINT_FILE} and results.json hold different rounds: one is older,"
            " or another run's; restore it from a copy"
        )
    results["rounds"] = list((checkpoint_rounds | stored_rounds).values())


def _index_rounds(results: Results) -> dict[tuple[Any, ...], Results]:
    """The key includes the training loss, which distinguishes the rounds of different runs."""
    return {
        (entry["stage"], entry["round"], entry["train_loss"]): entry for entry in results["rounds"]
    }
