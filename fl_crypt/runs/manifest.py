"""A run's manifest: its fixed settings, its files' checksums and its training progress.

The manifest is part of results.json, so one atomic write updates all of these together.
"""

import hashlib
import json
import secrets
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from fl_crypt.config.schema import SPEED_SETTINGS, flatten_config
from fl_crypt.runs.results import Privacy, RunResults, has_partial_confusion

MANIFEST_KEY = "manifest"

# The keys and sections that determine where and how a run executes, but not what it computes.
_EXECUTION_KEYS = (
    "output_dir",
    "keystore",
    "code_dirs",
    "data.path",
    "report",
    "label",
    "runtime",
    "device",
    "federation.quorum",
    "federation.connect_timeout",
    "federation.reply_timeout",
    *SPEED_SETTINGS,
)


def generate_token() -> str:
    """Return a random id for a run, an attempt or a commit."""
    return secrets.token_hex(8)


class BestRound(BaseModel):
    """The round with the best validation metric so far. A higher `score` is better."""

    number: int
    score: float
    client_states: dict[int, str]


class StageProgress(BaseModel):
    """The state of the round loop in one stage.

    Attributes:
        rounds_done: The number of completed rounds.
        scored: Whether the latest round has been evaluated.
        ended: Whether the stage's final model has been selected, and sent for evaluation.
        unevaluated_clients: The clients that the latest final evaluation lacked.
        partial_score_round: The round whose test metrics were unmasked without some clients.
        client_states: The checksum of each client's state after the latest round, by client id.
            A round replaces this dict and never changes it, so snapshots can share it.
        best: The best round, under `federation.keep_best`.
        cohort_sizes: The value that `runtime.cohort_size=auto` selected, by hardware.
    """

    rounds_done: int = 0
    scored: bool = True
    ended: bool = False
    unevaluated_clients: list[int] = []
    partial_score_round: int | None = None
    client_states: dict[int, str] = {}
    best: BestRound | None = None
    cohort_sizes: dict[str, int] = {}

    @property
    def selected_round(self) -> int:
        """The round whose model would be the stage's final model: the best, or else the latest."""
        return self.best.number if self.best else self.rounds_done

    @property
    def uses_earlier_round(self) -> bool:
        """Whether the stage has ended with the model of a round before its latest."""
        return self.ended and self.selected_round < self.rounds_done


class Manifest(BaseModel):
    """The `manifest` field of results.json.

    Attributes:
        commit: The id of the latest commit, which names its staging directory.
        revision: The number of commits.
        settings: The result of `get_fixed_settings`.
        model: The ViT's architecture and preprocessing.
        files: Each stored file's SHA-256, by its relative path. None for a file of format 1.
        stages: The progress of each stage that has started.
        was_remote: Whether the latest attempt had `runtime=remote`. None if it was not recorded.
        ledgers: Under DP-SGD, the server's copy of each client's privacy accountant state.
        is_privacy_checked: False if an earlier release trained the first round.
        prior_privacy: The privacy loss of the run that trained the initial weights.
    """

    commit: str = Field(default_factory=generate_token)
    revision: int = 0
    settings: dict[str, Any] = {}
    model: dict[str, Any] | None = None
    files: dict[str, str | None] = {}
    stages: dict[str, StageProgress] = {}
    was_remote: bool | None = None
    ledgers: dict[int, dict[str, Any]] = {}
    is_privacy_checked: bool = False
    prior_privacy: Privacy | None = None


def get_unevaluated_stages(results: RunResults, manifest: Manifest) -> list[str]:
    """Return the stages that have ended with a final evaluation that lacks some client.

    A stored run without `unevaluated_clients` shows this only in its confusion matrix.
    """
    return [
        stage
        for stage, progress in manifest.stages.items()
        if progress.ended
        and (progress.unevaluated_clients or has_partial_confusion(results, stage))
    ]


def get_fixed_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a config's nested `values` that determine its results, by dotted key."""
    return {
        key: value
        for key, value in flatten_config(values).items()
        if key not in _EXECUTION_KEYS and key.partition(".")[0] not in _EXECUTION_KEYS
    }


def describe_first_difference(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """Return a phrase with the first key that differs and both its values, or None if none does.

    A missing key is equal to None.
    """
    for key in {**expected, **actual}:
        if actual.get(key) != expected.get(key):
            return f"{key}={actual.get(key)}, but the run was made with {expected.get(key)}"
    return None


def compute_results_checksum(results: Mapping[str, Any]) -> str:
    """Return the SHA-256 of `results`, independent of key order and of the stored checksum."""
    without_checksum = {**results, MANIFEST_KEY: {**results[MANIFEST_KEY], "sha256": None}}
    return hashlib.sha256(json.dumps(without_checksum, sort_keys=True).encode()).hexdigest()
