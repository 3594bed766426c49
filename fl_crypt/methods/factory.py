"""Construction of a run's strategy, client mode, hooks and models, and their joint validation."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from fl_crypt.config.components import instantiate_component, locate_component
from fl_crypt.config.schema import Config
from fl_crypt.methods.flower_adapter import FlowerStrategy
from fl_crypt.methods.lda_head_init import LdaHeadInit, LocalLdaHeadInit
from fl_crypt.methods.strategy import Strategy
from fl_crypt.modes import ClientMode, build_models, get_merged_models, load_mode
from fl_crypt.privacy.dp_validation import validate_dp_compatibility
from fl_crypt.protocol.messages import MIN_SECURE_CLIENTS, Task
from fl_crypt.system.errors import InputError

PLAINTEXT_HINT = "set federation.secure=false to let the server see each client's update"


class HookProtocol(Protocol):
    """The structural type of `strategies.hooks.Hook`, which this package may not import."""

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None: ...

    def run(self, server: Any) -> None: ...


@dataclass
class RunComponents:
    """The validated components of a run.

    Attributes:
        mode: The client mode.
        hooks: The hooks in execution order. The encryption hook, if there is one, is the first.
        models: The model of each stage, with its initial weights.
    """

    mode: ClientMode
    hooks: list[HookProtocol]
    models: nn.ModuleDict


def build_components(config: Config, task: Task) -> RunComponents:
    """Build the components that `config` names, and have each validate the run.

    Args:
        config: The run's settings.
        task: Determines the models' input and output sizes.

    Raises:
        InputError: If a component cannot be built, or does not support the settings.
    """
    strategy = load_strategy(config)
    mode = load_mode(config)
    hooks = _load_hooks(config)
    if config.federation.patience and not config.federation.keep_best:
        raise InputError(
            f"federation.patience={config.federation.patience} needs a metric; set"
            " federation.keep_best, for example to accuracy"
        )
    stages = mode.stages()
    if strategy.personal and len(stages) > 1:
        raise InputError(
            f"this strategy trains a personalised ViT for each client, but the {stages[1].name}"
            " stage needs one global ViT; choose another strategy, or client=plain"
        )
    models = build_models(mode, config, task, initial=True)
    merged_models = get_merged_models(models)
    _validate_secure_aggregation(config)
    if config.privacy:
        validate_dp_compatibility(config, mode, merged_models)
    strategy.check(config, mode, merged_models)
    for hook in hooks:
        hook.check(config, mode, merged_models)
    return RunComponents(mode, hooks, models)


def load_strategy(config: Config) -> Strategy:
    """Return a new instance of `config.strategy`. A Flower strategy is wrapped in the adapter."""
    target = locate_component("strategy", config.strategy, config.code_dirs)
    if not (isinstance(target, type) and issubclass(target, Strategy)):
        return FlowerStrategy(config)
    strategy: Strategy = instantiate_component(
        "strategy", config.strategy, config.code_dirs, config=config
    )
    return strategy


def load_head_init_strategy(config: Config) -> Strategy:
    """Return the strategy of round 0, the LDA head initialisation."""
    return LdaHeadInit() if load_strategy(config).shares_first_head else LocalLdaHeadInit()


def should_aggregate_securely(config: Config) -> bool:
    """Resolve `federation.secure` for a new run. `auto` is secure in a remote run that allows it.

    Raises:
        InputError: If `federation.secure=true`, and the run cannot use secure aggregation.
    """
    _validate_secure_aggregation(config)
    if config.federation.secure == "auto":
        return config.is_remote and describe_secure_aggregation_conflict(config) is None
    return config.federation.secure is True


def describe_secure_aggregation_conflict(config: Config) -> str | None:
    """Return why the run cannot use secure aggregation, or None if it can."""
    if load_strategy(config).needs == "each":
        return "this strategy needs each client's update, not only their sum"
    client_count = config.federation.clients_per_round
    if client_count < MIN_SECURE_CLIENTS:
        return f"a round needs {MIN_SECURE_CLIENTS} clients or more, not {client_count}"
    return None


def _validate_secure_aggregation(config: Config) -> None:
    if config.federation.secure is not True:
        return
    conflict = describe_secure_aggregation_conflict(config)
    if conflict:
        raise InputError(f"federation.secure=true, but {conflict}; {PLAINTEXT_HINT}")


def _load_hooks(config: Config) -> list[HookProtocol]:
    specs = {"encryption": config.encryption}
    specs |= {f"hooks.{name}": spec for name, spec in config.hooks.items()}
    return [
        instantiate_component(config_key, spec, config.code_dirs)
        for config_key, spec in specs.items()
        if spec
    ]
