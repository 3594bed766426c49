"""`fl-crypt audit`: key-recovery attacks on a run's cipher, and membership inference."""

import itertools
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import nn

from fl_crypt.attacks import image_similarity, membership_inference
from fl_crypt.attacks.archive import count_archived_audits
from fl_crypt.attacks.cipher_audit import CipherAudit, ImageGrid, get_embeddings
from fl_crypt.attacks.table import Row
from fl_crypt.cipher.key import Key, KeyKind
from fl_crypt.data.dataset import Dataset
from fl_crypt.modes import VIT, build_models
from fl_crypt.runs.loader import TrainedRun, open_run
from fl_crypt.runs.results import get_round_entries
from fl_crypt.seda.config import STUDENT
from fl_crypt.system import extras, files
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger
from fl_crypt.system.process_state import restore_process_state
from fl_crypt.system.seeding import create_generator

_IMAGE_GRID_DIRECTORY = Path("private/audit")  # relative to the run directory


@torch.no_grad()
@restore_process_state()
def run_audit(run_dir: str | Path, *, examples: int, per_key: int, members: int) -> list[Row]:
    """Run key-recovery and membership inference attacks on a finished run.

    The results are added to results.json as `audit` and `membership`.

    Args:
        run_dir: The directory of a finished run.
        examples: The number of test images on which each recovered key is evaluated.
        per_key: The number of test images on which each random key is evaluated.
        members: The maximum number of training images for membership inference. Each is paired
            with a test or validation image.

    Returns:
        The rows of `audit`, which is empty if no model of the run can be encrypted.

    Raises:
        InputError: If a count is not a positive integer, or `run_dir` is not a finished run.
    """
    extras.require_extra("audit", "the audit")
    for name, count in {"examples": examples, "per_key": per_key, "members": members}.items():
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{name}={count!r}: the audit needs at least one image")
    with open_run(run_dir) as run, run.hardware.use_full_precision():
        test_split = run.data.test.select(slice(examples))
        model_names = _list_encryptable_models(run)
        public_vit = _load_public_vit(run) if VIT in model_names else None
        membership_rows = _run_membership_inference(run, members)

        audit_rows: list[Row] = []
        grid_by_path: dict[Path, ImageGrid] = {}
        for model_name, key_kind in itertools.product(model_names, get_args(KeyKind)):
            logger.info("Auditing the %s under a temporary %s key", model_name, key_kind)
            public_model = public_vit if model_name == VIT else None
            cipher_audit = CipherAudit(run, model_name, key_kind, test_split, public_model)
            rows, grid = cipher_audit.run_attacks(per_key)
            grid_path = _get_image_grid_path(run, model_name, key_kind)
            grid_by_path[grid_path] = grid
            audit_rows += [row | {"picture": str(grid_path)} for row in rows]

        # Nothing is written until every attack has finished.
        new_results = {"membership": membership_rows}
        if audit_rows:
            new_results["audit"] = audit_rows
            files.create_private_directory(run.directory.path / _IMAGE_GRID_DIRECTORY)
        for grid_path, grid in grid_by_path.items():
            image_similarity.save_image_grid(grid, run.directory.path / grid_path, private=True)
        run.add_results(new_results)
        return audit_rows


def _list_encryptable_models(run: TrainedRun) -> list[str]:
    model_names = []
    for name in (VIT, STUDENT):
        if name not in run.models:
            continue
        try:
            if run.mode.keyed_tensors(name, run.models[name], Key.generate("permutation")):
                model_names.append(name)
        except InputError as error:
            logger.info("Only membership inference is run on the %s: %s", name, error)
    return model_names


def _load_public_vit(run: TrainedRun) -> nn.Module | None:
    """Return the pretrained checkpoint from which the run started, or None if it had none."""
    if not run.config.model.pretrained:
        return None
    public_vit = build_models(run.mode, run.config, run.task, initial=True, merged=True)[VIT]
    public_shapes = [tensor.shape for tensor in get_embeddings(public_vit)]
    trained_shapes = [tensor.shape for tensor in get_embeddings(run.models[VIT])]
    if public_shapes != trained_shapes:
        raise InputError(
            f"model.name={run.config.model.name} is not the checkpoint that the run began with:"
            " the shapes of its embeddings differ; restore it"
        )
    return public_vit


def _get_image_grid_path(run: TrainedRun, model_name: str, key_kind: KeyKind) -> Path:
    """Return a relative path to which no archived audit of `model_name` refers."""
    archived_count = count_archived_audits(run.results, model_name)
    suffix = f"-{archived_count + 1}" if archived_count else ""
    return _IMAGE_GRID_DIRECTORY / f"{model_name}-{key_kind}{suffix}.png"


def _run_membership_inference(run: TrainedRun, max_member_count: int) -> list[Row]:
    """Return a row of `membership` for each of the run's models."""
    rng = create_generator(run.config.seed, "membership")
    members, non_members = membership_inference.sample_matched_pairs(
        _get_trained_shards(run), max_member_count, rng
    )
    groups = None
    if members.groups is not None and non_members.groups is not None:
        groups = np.concatenate([members.groups, non_members.groups])
    rows = []
    for name, classifier in run.create_classifiers().items():
        logger.info("Membership inference on the %s, with %d training images", name, len(members))
        metrics = membership_inference.compute_roc_metrics(
            membership_inference.compute_log_odds(classifier, members, run.hardware),
            membership_inference.compute_log_odds(classifier, non_members, run.hardware),
            groups=groups,
        )
        rows.append({"model": name, **metrics})
    return rows


def _get_trained_shards(run: TrainedRun) -> list[Dataset]:
    """Return the shards of the clients that trained, or all shards if none did.

    The training split is not used instead, since a partitioner may assign an image to no client.
    """
    round_entries = get_round_entries(run.results)
    client_ids = {client_id for entry in round_entries for client_id in entry["clients"]}
    return [run.shards[client_id] for client_id in sorted(client_ids)] or run.shards
