"""The context in which a client handles one message: its config, keys, data and state."""

from functools import cached_property
from pathlib import Path

from flwr.app import RecordDict

from clients import policy
from fl_crypt.config import schema
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.node import get_client_id, load_node_data, load_run_shards
from fl_crypt.data.pins import DataPins
from fl_crypt.keys.keystore import Keystore, get_client_party
from fl_crypt.privacy.secure_aggregation.client import SecAggClient
from fl_crypt.protocol.messages import RunContext
from fl_crypt.runs.client_state import ClientStateStore
from fl_crypt.runtimes.flower import is_called_by_simulation_engine
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import set_default_error_code


class ClientContext:
    """One client's view of a run, constructed for every message.

    Args:
        content: The records of the server's request.
        node_config: The Flower node config, which the node's launcher controls.

    Attributes:
        config: The run's config, after the site policy has been applied.
        run_context: The request's run context, with `config` in place of the server's config.

    Raises:
        InputError: If the request or the node config is invalid, or the site rejects the run.
    """

    def __init__(self, content: RecordDict, node_config: policy.NodeConfig) -> None:
        run_context = RunContext.from_records(content)
        with set_default_error_code(ErrorCode.INVALID_REQUEST):
            requested_config = schema.config_from_json(run_context.config)
        with set_default_error_code(ErrorCode.INVALID_NODE_CONFIG):
            self.config = policy.apply_site_policy(requested_config, node_config)
            requirements = policy.parse_site_requirements(node_config)
        requirements.validate_run(self.config, is_secure=run_context.secure)
        config_json = schema.config_to_json(self.config)
        self.run_context = run_context.model_copy(update={"config": config_json})
        self.client_id = get_client_id(node_config)
        self.keystore = Keystore(self.config.keystore, get_client_party(self.client_id))
        self._node_config = node_config

    @cached_property
    def data(self) -> Dataset:
        """The client's shard. Its labels index the federation's classes, once those are known."""
        with set_default_error_code(ErrorCode.DATA_SETTINGS_MISMATCH):
            shard = load_node_data(self.run_context, self._node_config)
        task = self.run_context.task
        return shard.remap_labels(task.classes) if task else shard

    @cached_property
    def shards(self) -> list[Dataset]:
        """Every client's shard, in a run whose clients are all on this machine."""
        with set_default_error_code(ErrorCode.DATA_SETTINGS_MISMATCH):
            return load_run_shards(self.config, self.run_context)

    @cached_property
    def state_store(self) -> ClientStateStore:
        """The client's state: in the run directory if that is shared, otherwise in the keystore."""
        if self._shares_run_directory:
            output_directory = Path(str(self.config.output_dir))
            return ClientStateStore.from_run_directory(output_directory, self.client_id)
        return ClientStateStore(self._local_run_directory)

    @cached_property
    def secagg_client(self) -> SecAggClient:
        """The client's side of the secure aggregation protocol."""
        directory = self.state_store.directory / "sums"
        return SecAggClient(
            self.client_id, self.keystore.identity, directory, self.run_context.attempt
        )

    @property
    def error_log_directory(self) -> Path | None:
        """The directory of the client's exception log, or None to log to stderr at a real site.

        A local client's stderr may be discarded, and Ray forwards it to the SuperLink.
        """
        is_local = self._shares_run_directory or is_called_by_simulation_engine()
        return self.state_store.directory if is_local else None

    @property
    def ledger_path(self) -> Path:
        """The file that stores the state of the client's DP-SGD privacy accountant."""
        return self._local_run_directory / "ledger.json"

    def create_data_pins(self, *, is_starting: bool) -> DataPins:
        """Return the data pins of this attempt. A node with a prepared shard reuses its launcher's.

        Args:
            is_starting: Whether the message is the first of the attempt.
        """
        return DataPins(
            self.run_context.run_id,
            self.run_context.attempt,
            is_starting=is_starting,
            reuse_accepted=self.run_context.reuse_data or "shard" in self._node_config,
        )

    @property
    def _shares_run_directory(self) -> bool:
        output_directory = self.config.output_dir
        if not output_directory or "keystore" in self._node_config:
            return False
        return Path(output_directory, "private").is_dir()

    @property
    def _local_run_directory(self) -> Path:
        return self.keystore.directory / "runs" / self.run_context.run_id
