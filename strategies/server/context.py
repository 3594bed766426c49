"""The server's state during one attempt at a run."""

from flwr.serverapp import Grid

from fl_crypt.attacks.archive import archive_results
from fl_crypt.methods.factory import RunComponents
from fl_crypt.methods.lda_head_init import is_head_init_enabled
from fl_crypt.models.flat import Layout, flatten_state
from fl_crypt.modes import VIT
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.messages import FrozenWeightsDigest, Records
from fl_crypt.reporting.tensorboard import RoundEventWriter
from fl_crypt.runs.checkpoint import StageState, get_current_weights
from fl_crypt.runs.directory import REPORT_DIRECTORY
from fl_crypt.runs.results import aggregate_comparisons, create_empty_comparison
from fl_crypt.runs.store import StoredRun
from strategies.server.aggregators import AggregationProtocol, PlaintextAggregationProtocol
from strategies.server.client_manager import ClientManager
from strategies.server.cohorts import CohortScheduler, describe_message_requirement
from strategies.server.privacy_budget import PrivacyBudget
from strategies.server.sampling import ClientSampler
from strategies.server.secure_aggregation import SecureAggregationProtocol


class ServerContext:
    """The objects that the round loops of all stages share.

    Args:
        run: The stored run.
        client_manager: The connected clients.
        components: The client mode, and the models with their initial weights.
        checkpoint: The stored state of each stage, which is empty for a new run.
        grid: The connection to the clients, which may also execute cohort tasks.

    Attributes:
        stage_states: The weights and the strategy's state of each stage, in training order.
        layouts: The position of each tensor in the flat weights, by stage.
        privacy_budget: None unless the run uses DP-SGD.
        message_requirement: Why each client needs a message of its own, or None if it does not.
        cohorts: Serves training and evaluation without messages. None with `message_requirement`.

    Raises:
        InputError: If the remaining rounds would exceed a client's privacy budget.
    """

    def __init__(
        self,
        run: StoredRun,
        client_manager: ClientManager,
        components: RunComponents,
        checkpoint: dict[str, StageState],
        grid: Grid,
    ) -> None:
        models = components.models
        self.run = run
        self.config = run.config
        self.mode = components.mode
        self.client_manager = client_manager
        self.sampler = ClientSampler(run.config)
        self.event_writer = RoundEventWriter(run.directory.path / REPORT_DIRECTORY)
        self.has_head_init = is_head_init_enabled(run.config, client_manager.task, models[VIT])

        self.aggregation_protocol: AggregationProtocol = PlaintextAggregationProtocol()
        if client_manager.is_secure:
            self.aggregation_protocol = SecureAggregationProtocol(client_manager)
        self.privacy_budget: PrivacyBudget | None = None
        if run.config.privacy:
            self.privacy_budget = PrivacyBudget(run, client_manager.clients, self.sampler)

        self.message_requirement = describe_message_requirement(
            grid, run.config, self.mode, is_secure=client_manager.is_secure
        )
        self.cohorts: CohortScheduler | None = None
        if not self.message_requirement:
            self.cohorts = CohortScheduler(grid, run, client_manager, components)

        self.layouts = {stage: Layout(model) for stage, model in models.items()}
        self._initial_weights = {
            stage: Weights(*flatten_state(model)) for stage, model in models.items()
        }
        self.stage_states = {
            stage: checkpoint.get(stage) or StageState(weights)
            for stage, weights in self._initial_weights.items()
        }
        del self._initial_weights[VIT]  # only a later stage ever restarts

    def get_weights(self, stage: str) -> Weights:
        """Return the latest weights of `stage` or, once it has ended, those of its best round."""
        return get_current_weights(self.run, stage, self.stage_states[stage])

    def get_weights_by_stage(self, last_stage: str | None = None) -> dict[str, Weights]:
        """Return the weights of all stages up to `last_stage`; None is all."""
        weights_by_stage = {}
        for stage in self.stage_states:
            weights_by_stage[stage] = self.get_weights(stage)
            if stage == last_stage:
                break
        return weights_by_stage

    def get_weight_records(self, last_stage: str | None = None) -> Records:
        """Return the records that transmit `get_weights_by_stage(last_stage)`."""
        records = FrozenWeightsDigest(sha256=self.run.results_dict["fixed_sha256"]).to_records()
        for stage, weights in self.get_weights_by_stage(last_stage).items():
            records |= weights.to_records(stage)
        return records

    def count_weight_bytes(self, last_stage: str) -> int:
        """Return the size of the arrays in `get_weight_records(last_stage)`."""
        stage_weights = self.get_weights_by_stage(last_stage).values()
        return sum(weights.count_bytes() for weights in stage_weights)

    def invalidate_stages_from(self, stage: str) -> None:
        """Discard everything that depends on the previous model of `stage`, which has a new one.

        The later stages restart. If training had ended, the attack results about the replaced
        models are archived, and the clients' keys and encrypted evaluations are reset.
        """
        results = self.run.results
        progress_by_stage = self.run.manifest.stages
        selected_rounds = {name: entry.selected_round for name, entry in progress_by_stage.items()}
        stage_names = list(self.stage_states)
        later_stages = stage_names[stage_names.index(stage) + 1 :]

        self._initial_weights.pop(stage, None)
        for later_stage in later_stages:
            self.stage_states[later_stage] = StageState(self._initial_weights[later_stage])
            progress_by_stage.pop(later_stage, None)
            results.get("confusion", {}).pop(later_stage, None)
        results["rounds"] = [
            entry for entry in results["rounds"] if entry["stage"] not in later_stages
        ]
        if not results["model_sha256"]:
            return

        archive_results(self.run.results_dict, [stage, *later_stages], selected_rounds)
        results["model_sha256"] = None
        results["models"] = {}
        for client in results["clients"]:
            self.reset_client_key(client["id"])
        test_counts = [client["test_examples"] for client in results["clients"]]
        results["final"] = aggregate_comparisons(results["clients"], test_counts)

    def reset_client_key(self, client_id: int) -> None:
        """Mark a client as needing a new key, and discard its encrypted evaluation."""
        client = self.run.results_dict["clients"][client_id]
        client |= {
            **create_empty_comparison(),
            "plain_accuracy": client["plain_accuracy"],
            "key_id": None,
        }
        client.pop("models", None)
