"""Validation of a new or resumed run. It writes no file, so a rejected resume changes nothing."""

import json

from flwr.serverapp import Grid

from fl_crypt.config.schema import flatten_config
from fl_crypt.methods.factory import (
    PLAINTEXT_HINT,
    HookProtocol,
    RunComponents,
    build_components,
    describe_secure_aggregation_conflict,
    load_strategy,
    should_aggregate_securely,
)
from fl_crypt.methods.strategy import Strategy
from fl_crypt.models.adapters import hash_frozen_weights
from fl_crypt.models.factory import get_heads
from fl_crypt.modes import VIT, Stage
from fl_crypt.protocol.messages import Task
from fl_crypt.runs.checkpoint import StageState, load_checkpoint
from fl_crypt.runs.integrity import SHARD_FIELDS, validate_data_fingerprints, validate_keystore
from fl_crypt.runs.manifest import describe_first_difference
from fl_crypt.runs.privacy_record import ZERO_OUT_RELATION, load_prior_privacy
from fl_crypt.runs.results import create_empty_comparison
from fl_crypt.runs.store import StoredRun
from fl_crypt.runs.unmasking_log import has_unmasked_sums
from fl_crypt.system.errors import InputError
from strategies.server.client_manager import ClientManager
from strategies.server.context import ServerContext

_MAX_SECURE_CLASS_COUNT = 4096  # each client sends a dense confusion matrix


def validate_run(grid: Grid, run: StoredRun) -> tuple[ServerContext, list[HookProtocol]]:
    """Connect to the clients, and check that they, the stored files and the model match the run.

    Args:
        grid: Flower's connection to the nodes.
        run: Its results and its manifest get a description of the clients and the model. They are
            changed in memory only.

    Returns:
        The server's state, and the hooks in execution order.

    Raises:
        InputError: If the run cannot start or continue with these settings, files or clients.
        RunError: If a client does not connect or fails the handshake.
    """
    run.verify_files()
    validate_keystore(run)
    checkpoint = load_checkpoint(run)
    # From its first committed round or unmasked sum on, a run's data and protocol are fixed.
    has_aggregated = bool(checkpoint) or (bool(run.results["clients"]) and has_unmasked_sums(run))
    is_secure = _resolve_secure_aggregation(run, has_aggregated=has_aggregated)
    run.results["secure"] = is_secure
    run.manifest.was_remote = run.config.is_remote

    client_manager = ClientManager(grid, run, is_secure=is_secure)
    task = client_manager.task
    if is_secure and len(task.classes) > _MAX_SECURE_CLASS_COUNT:
        raise InputError(
            f"secure aggregation supports up to {_MAX_SECURE_CLASS_COUNT:,} classes, not"
            f" {len(task.classes):,}; set federation.secure=false"
        )
    _register_clients(run, client_manager, has_aggregated=has_aggregated)
    _validate_clients(run, client_manager)

    components = build_components(run.config, task)
    _register_model(run, components, task, has_checkpoint=bool(checkpoint))
    if checkpoint:
        _validate_checkpoint(checkpoint, components)
    _validate_round_counts(run, components.mode.stages())

    strategy = load_strategy(run.config)
    if not checkpoint:
        _register_prior_privacy(run, strategy)
    run.results["personal"] = strategy.personal
    return ServerContext(run, client_manager, components, checkpoint, grid), components.hooks


def _resolve_secure_aggregation(run: StoredRun, *, has_aggregated: bool) -> bool:
    """Return whether aggregation is secure. A run keeps the protocol of its first aggregation.

    With `runtime=remote`, plaintext aggregation requires `federation.secure=false`, unless the
    stored run has already aggregated in plaintext with that runtime.
    """
    config = run.config
    lacks_plaintext_consent = config.is_remote and config.federation.secure == "auto"
    if not has_aggregated:
        conflict = describe_secure_aggregation_conflict(config)
        if lacks_plaintext_consent and conflict:
            raise InputError(
                f"runtime=remote uses secure aggregation, but {conflict}; {PLAINTEXT_HINT}"
            )
        return should_aggregate_securely(config)

    is_secure = run.results.get("secure", False)
    if is_secure and config.federation.secure is False:
        raise InputError("federation.secure=false cannot apply: the run has aggregated securely")
    was_remote = run.manifest.was_remote
    if was_remote is None:
        was_remote = run.directory.read_config().is_remote
    if not is_secure and lacks_plaintext_consent and not was_remote:
        raise InputError(
            "runtime=remote uses secure aggregation, but this run has aggregated in plaintext, and"
            f" a resume keeps that; {PLAINTEXT_HINT}"
        )
    return is_secure


def _register_clients(
    run: StoredRun, client_manager: ClientManager, *, has_aggregated: bool
) -> None:
    """Add the clients' data fingerprints to the results, or verify them if they are fixed."""
    clients = client_manager.clients
    results = run.results_dict
    fingerprints = [client.model_dump(mode="json", include=SHARD_FIELDS) for client in clients]
    if has_aggregated:
        validate_data_fingerprints(run.results, client_manager.task.classes, fingerprints)
    else:
        results["clients"] = [
            {"id": client.client_id, "site": client.site, "key_id": None}
            | create_empty_comparison()
            for client in clients
        ]
    for client_result, fingerprint in zip(results["clients"], fingerprints, strict=True):
        client_result |= fingerprint
    results.update(client_manager.task.model_dump(mode="json"))


def _validate_clients(run: StoredRun, client_manager: ClientManager) -> None:
    """Check that the clients have the stored states and the splits that the run needs."""
    for client in client_manager.clients:
        state_ref = run.get_state_ref(client.client_id)
        required_checksums = {*state_ref.checksum_by_stage.values(), *state_ref.retained_checksums}
        if not required_checksums <= set(client.state_checksums):
            raise InputError(
                f"client {client.client_id} has lost the state from its earlier rounds; restore"
                " RUN/private/clients, or at a site the `runs` directory in its keystore"
            )
    keep_best = run.config.federation.keep_best
    if keep_best and not any(client.validation_examples for client in client_manager.clients):
        raise InputError(
            f"federation.keep_best={keep_best} needs validation images; set"
            " data.source.evaluate=both"
        )


def _register_model(
    run: StoredRun, components: RunComponents, task: Task, *, has_checkpoint: bool
) -> None:
    """Record the ViT's architecture and frozen weights. With a checkpoint, verify them first."""
    vit = components.models[VIT]
    # With a checkpoint, the head comes from it, whatever model.name currently contains.
    needs_trained_head = not has_checkpoint and run.config.client.get("fine_tune") is False
    if needs_trained_head and not any(tensor.any() for tensor in get_heads(vit).parameters()):
        raise InputError(
            "client.fine_tune=false needs a model.name trained on these classes; `label_names` in"
            " its config.json must name them all"
        )

    frozen_sha256 = hash_frozen_weights(vit)
    description = components.mode.describe(VIT, vit, task)
    description.pop("label_names", None)
    architecture = json.loads(json.dumps(flatten_config(description)))  # as the manifest stores it
    if has_checkpoint:
        if run.results.get("fixed_sha256") != frozen_sha256:
            raise InputError(
                "model.name no longer has the weights that the run began with; restore it"
            )
        difference = describe_first_difference(architecture, run.manifest.model or architecture)
        if difference:
            raise InputError(f"model.name now has {difference}; restore it, or start a new run")
    run.results["fixed_sha256"] = frozen_sha256
    run.manifest.model = architecture


def _validate_checkpoint(checkpoint: dict[str, StageState], components: RunComponents) -> None:
    for stage in components.mode.stages():
        model = components.models[stage.name]
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        stage_state = checkpoint.get(stage.name)
        if stage_state is None or stage_state.weights.parameters.size != parameter_count:
            raise InputError(f"the checkpoint has no {stage.name} that fits this config.yaml")


def _validate_round_counts(run: StoredRun, stages: list[Stage]) -> None:
    for stage in stages:
        progress = run.manifest.stages.get(stage.name)
        completed_count = progress.rounds_done if progress else 0
        if completed_count > stage.rounds:
            raise InputError(
                f"the {stage.name} stage has completed {completed_count} rounds; it cannot go back"
                f" to {stage.rounds}"
            )
        if completed_count < stage.rounds:
            break  # the later stages restart


def _register_prior_privacy(run: StoredRun, strategy: Strategy) -> None:
    """If the run reports an epsilon, record that of the run that trained its initial weights."""
    if run.config.privacy:
        adjacency_relation = ZERO_OUT_RELATION
    else:
        privacy = strategy.privacy_spent(1)
        adjacency_relation = privacy["neighbours"] if privacy else ""
    if adjacency_relation:
        run.manifest.prior_privacy = load_prior_privacy(run.config, adjacency_relation)
        run.manifest.is_privacy_checked = True
