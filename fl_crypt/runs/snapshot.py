"""An in-memory snapshot of a run between two steps of the round loop, for a later commit."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from flwr.app import ArrayRecord

from fl_crypt.runs.checkpoint import StageState, save_checkpoint
from fl_crypt.runs.results import Results
from fl_crypt.runs.store import StoredRun

# The fields of the results that a step changes in place, besides `rounds` and `clients`.
_MUTABLE_FIELDS = ("head_start", "confusion", "machines", "warnings")


class RunSnapshot:
    """The results, the progress and the checkpoint that a commit of `run` would store now.

    It copies only what a later step changes in place. It shares the weights, which are immutable,
    and every round's entry but the latest.

    Args:
        run: The run.
        states: The state of each stage, by name. Each `strategy` must stay unchanged; see
            `copy_strategy_state`.
    """

    def __init__(self, run: StoredRun, states: Mapping[str, StageState]) -> None:
        results = run.results_dict
        self._directory = run.directory
        self._states = {name: replace(state) for name, state in states.items()}
        self._stages = {name: entry.model_copy() for name, entry in run.manifest.stages.items()}
        self._results = results | {
            name: results[name].copy() for name in _MUTABLE_FIELDS if name in results
        }
        self._earlier_round_count = max(0, len(results["rounds"]) - 1)
        self._latest_rounds = [entry.copy() for entry in results["rounds"][-1:]]
        self._client_accuracies = list(map(itemgetter("plain_accuracy"), results["clients"]))

    def commit(self) -> Results:
        """Commit the snapshot, and return its results. The caller must hold the directory's lock.

        The run is read again, because an exception may have interrupted a commit of the original.
        """
        run = StoredRun(self._directory)
        run.manifest.stages = self._stages
        results = run.results_dict
        results.clear()
        results |= self._results
        results["rounds"] = results["rounds"][: self._earlier_round_count] + self._latest_rounds
        results["clients"] = [
            client | {"plain_accuracy": accuracy}
            for client, accuracy in zip(results["clients"], self._client_accuracies, strict=True)
        ]
        save_checkpoint(run, self._states)
        run.commit()
        return results


def copy_strategy_state(value: Any) -> Any:
    """Return a deep copy of a strategy's state. A tensor stays on its device."""
    if isinstance(value, dict) and not isinstance(value, ArrayRecord):
        return {key: copy_strategy_state(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_strategy_state(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return copy.deepcopy(value)
