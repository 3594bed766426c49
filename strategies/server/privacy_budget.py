"""The server's copy of the clients' DP-SGD accountant states. Each client enforces its own."""

from collections import Counter
from collections.abc import Sequence

from fl_crypt.modes import VIT
from fl_crypt.privacy.accounting import (
    BUDGET_RECOVERY_HINT,
    add_local_rounds,
    get_spent_epsilon,
    get_spent_replace_one_epsilon,
)
from fl_crypt.protocol.messages import AccountantState, ClientInfo
from fl_crypt.runs.privacy_record import ZERO_OUT_RELATION, get_incremental_epsilon, record_privacy
from fl_crypt.runs.results import Privacy
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.errors import InputError
from strategies.server.sampling import ClientSampler


class PrivacyBudget:
    """An upper bound on the privacy loss of each client under DP-SGD.

    It is stored with the run, so a client that loses its ledger cannot lower it.

    Args:
        run: A run with `privacy=dp_sgd`.
        clients: The handshake replies, which have the clients' own accountant states.
        sampler: Determines the clients of the remaining rounds.

    Raises:
        InputError: If the remaining rounds would exceed a client's budget, or include a client
            that has lost its ledger.
    """

    def __init__(
        self, run: StoredRun, clients: Sequence[ClientInfo], sampler: ClientSampler
    ) -> None:
        assert run.config.privacy
        self._run = run
        self._config = run.config.privacy
        self._states: dict[int, AccountantState] = {}
        self._ids_with_lost_ledger: set[int] = set()

        completed_counts = Counter(
            client_id for entry in run.results["rounds"] for client_id in entry["clients"]
        )
        for client in clients:
            self._merge_reported_state(client, completed_counts[client.client_id])
        if not run.manifest.ledgers:
            self._infer_spent_rounds(get_incremental_epsilon(run))
        self._validate_remaining_rounds(sampler)
        if "privacy" in run.results:
            self._update_run()

    def record_round(self, client_ids: Sequence[int]) -> None:
        """Add one local round for each of `client_ids`, and update the run's epsilon."""
        for client_id in client_ids:
            self._states[client_id] = add_local_rounds(self._states[client_id], 1)
        self._update_run()

    def _update_run(self) -> None:
        """Put the states into the manifest, and the maximum epsilon into the results."""
        self._run.manifest.ledgers = {
            client_id: state.model_dump() for client_id, state in self._states.items()
        }
        distinct_states = set(self._states.values())
        privacy = Privacy(
            epsilon=max(map(self._get_epsilon, distinct_states)),
            delta=self._config.delta,
            neighbours=ZERO_OUT_RELATION,
            replace_one_epsilon=max(
                get_spent_replace_one_epsilon(state, self._config) for state in distinct_states
            ),
        )
        record_privacy(self._run, privacy)

    def _merge_reported_state(self, client: ClientInfo, completed_count: int) -> None:
        """Keep the larger of the client's and the server's count, and detect a lost ledger."""
        reported = client.ledger
        if reported is None:
            raise InputError(f"client {client.client_id} sent no privacy ledger")
        stored = reported
        stored_fields = self._run.manifest.ledgers.get(client.client_id)
        if stored_fields and stored_fields["turns"]:
            stored = AccountantState(**stored_fields)

        missing_count = stored.turns - reported.turns
        is_recalibrated = add_local_rounds(reported, missing_count) != stored
        if is_recalibrated or reported.turns < completed_count:
            self._ids_with_lost_ledger.add(client.client_id)
        self._states[client.client_id] = add_local_rounds(stored, max(0, -missing_count))

    def _infer_spent_rounds(self, stored_epsilon: float) -> None:
        """For a run that stored only its epsilon: raise all clients to it, unless one has it."""
        if max(map(self._get_epsilon, self._states.values())) >= stored_epsilon:
            return
        for client_id, state in self._states.items():
            while self._get_epsilon(state) < stored_epsilon:
                state = add_local_rounds(state, 1)
            self._states[client_id] = state

    def _validate_remaining_rounds(self, sampler: ClientSampler) -> None:
        first_round = len(self._run.results["rounds"]) + 1
        planned_counts = Counter(
            client_id
            for round_number in range(first_round, self._run.config.federation.rounds + 1)
            for client_id in sampler.sample_clients(VIT, round_number)
        )
        blocked_ids = self._ids_with_lost_ledger & planned_counts.keys()
        if blocked_ids:
            raise InputError(
                f"client {min(blocked_ids)} has lost its privacy ledger, so it cannot continue"
                " training; restore the `runs` directory in its keystore"
            )
        for client_id, round_count in planned_counts.items():
            epsilon = self._get_epsilon(add_local_rounds(self._states[client_id], round_count))
            if epsilon > self._config.epsilon:
                raise InputError(
                    f"the remaining rounds would take client {client_id} to epsilon {epsilon:.3g},"
                    f" past its budget of {self._config.epsilon:g}; {BUDGET_RECOVERY_HINT}"
                )

    def _get_epsilon(self, state: AccountantState) -> float:
        return get_spent_epsilon(state, self._config)
