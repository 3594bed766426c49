"""Privacy accounting for the Gaussian mechanism, and each client's persistent accountant state.

A client stores its state in its keystore and never rolls it back, so restoring an older copy of
the run directory does not restore spent budget. Opacus and dp-accounting are slow to import, so
each function imports them when it is called.
"""

import math
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from fl_crypt.config.schema import Config, PrivacyConfig
from fl_crypt.protocol.messages import AccountantState
from fl_crypt.system import files
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import ClientRejectedError, InputError

BUDGET_RECOVERY_HINT = "raise privacy.epsilon on resume, or lower federation.rounds"

# Opacus's default Renyi orders, and larger ones for small budgets.
_RDP_ALPHAS = [1 + tenths / 10 for tenths in range(1, 100)] + [*range(11, 64), 128, 256, 512, 1024]
_PLD_DISCRETIZATION_INTERVAL = 1e-3  # the privacy loss is rounded up to a multiple of this


@cache
def get_epsilon(noise_multiplier: float, sample_rate: float, steps: int, delta: float) -> float:
    """Return the epsilon of the Poisson-subsampled Gaussian mechanism, by the RDP accountant.

    Args:
        noise_multiplier: The noise's standard deviation divided by the sensitivity.
        sample_rate: The probability that a step samples a given example.
        steps: The number of steps that are composed.
        delta: The delta of the (epsilon, delta) guarantee.
    """
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(noise_multiplier, sample_rate, steps)] if steps else []
    return float(accountant.get_epsilon(delta, _RDP_ALPHAS))


@cache
def get_replace_one_epsilon(
    noise_multiplier: float, sample_rate: float, steps: int, delta: float
) -> float:
    """Return the epsilon under replace-one adjacency, by the privacy loss distribution (PLD).

    The arguments are those of `get_epsilon`.

    Raises:
        InputError: If `delta` is too small for the accountant.
    """
    import dp_accounting

    if not steps:
        return 0.0
    accountant = dp_accounting.pld.PLDAccountant(
        dp_accounting.NeighboringRelation.REPLACE_ONE, _PLD_DISCRETIZATION_INTERVAL
    )
    gaussian_event = dp_accounting.GaussianDpEvent(noise_multiplier)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(sample_rate, gaussian_event), steps)
    # The accountant truncates its tails, and returns infinity for a delta of 1e-15 or less.
    epsilon = float(accountant.get_epsilon(delta))
    if not math.isfinite(epsilon):
        raise InputError(f"privacy.delta={delta:g} is too small for the accountant; raise it")
    return epsilon


@cache
def get_noise_multiplier(
    target_epsilon: float, sample_rate: float, steps: int, delta: float
) -> float:
    """Return the noise multiplier for which `get_epsilon` is just below `target_epsilon`.

    The other arguments are those of `get_epsilon`.

    Raises:
        InputError: If no noise multiplier reaches `target_epsilon`.
    """
    from opacus.accountants import utils

    try:
        noise_multiplier = utils.get_noise_multiplier(
            target_epsilon=target_epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=steps,
            accountant="rdp",
            epsilon_tolerance=target_epsilon / 300,
            alphas=_RDP_ALPHAS,
        )
    except ValueError:
        raise InputError(
            f"no noise multiplier achieves epsilon={target_epsilon:g} at delta={delta:g};"
            " raise epsilon"
        ) from None
    return float(noise_multiplier)


def get_spent_epsilon(state: AccountantState, privacy: PrivacyConfig) -> float:
    """Return the epsilon that `state` has spent at `privacy.delta`, under zero-out adjacency."""
    steps = state.turns * state.steps_per_turn
    return get_epsilon(state.noise_multiplier, state.sample_rate, steps, privacy.delta)


def get_spent_replace_one_epsilon(state: AccountantState, privacy: PrivacyConfig) -> float:
    """Return the epsilon that `state` has spent at `privacy.delta`, under replace-one adjacency."""
    steps = state.turns * state.steps_per_turn
    return get_replace_one_epsilon(state.noise_multiplier, state.sample_rate, steps, privacy.delta)


def add_local_rounds(state: AccountantState, round_count: int) -> AccountantState:
    """Return a copy of `state` that accounts for `round_count` more local rounds."""
    return state.model_copy(update={"turns": state.turns + round_count})


def load_or_create_accountant_state(
    path: Path, config: Config, example_count: int
) -> AccountantState:
    """Load a client's accountant state, or create and store it.

    A new state has the noise multiplier that spends `privacy.epsilon` in `federation.rounds`.

    Args:
        path: The client's ledger.json for this run.
        config: The run's config, in which `privacy` must be set.
        example_count: The number of the client's training examples.

    Raises:
        ClientRejectedError: If the file at `path` is not a valid state.
    """
    assert config.privacy
    if path.exists():
        try:
            return AccountantState.model_validate_json(path.read_bytes())
        except ValidationError:
            raise ClientRejectedError(
                f"the privacy accountant state {path} is damaged; restore it",
                code=ErrorCode.PRIVACY_LEDGER_LOST,
            ) from None
    steps_per_epoch = math.ceil(example_count / config.train.batch_size)
    steps_per_round = steps_per_epoch * config.train.epochs
    sample_rate = 1 / steps_per_epoch
    total_steps = steps_per_round * config.federation.rounds
    noise_multiplier = get_noise_multiplier(
        config.privacy.epsilon, sample_rate, total_steps, config.privacy.delta
    )
    state = AccountantState(
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps_per_turn=steps_per_round,
        turns=0,
    )
    _save_accountant_state(path, state)
    return state


def record_local_round(path: Path, config: Config, example_count: int) -> AccountantState:
    """Store the privacy cost of one more local round, and return the new state.

    Call this before training, so that an interrupted round is accounted for too. The arguments
    are those of `load_or_create_accountant_state`.

    Raises:
        ClientRejectedError: If the round would exceed `privacy.epsilon`. It is then not recorded.
    """
    assert config.privacy
    state = add_local_rounds(load_or_create_accountant_state(path, config, example_count), 1)
    if get_spent_epsilon(state, config.privacy) > config.privacy.epsilon:
        raise ClientRejectedError(
            f"another local round would exceed privacy.epsilon={config.privacy.epsilon:g};"
            f" {BUDGET_RECOVERY_HINT}",
            code=ErrorCode.PRIVACY_BUDGET_EXHAUSTED,
        )
    _save_accountant_state(path, state)
    return state


def _save_accountant_state(path: Path, state: AccountantState) -> None:
    files.create_private_directory(path.parent)
    files.write_bytes(path, state.model_dump_json().encode(), private=True)
