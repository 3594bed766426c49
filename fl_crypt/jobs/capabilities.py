"""Whether the configured strategy and client mode support an optional feature.

The shipped classes are listed by `_target_`, so that composing a config does not import torch.
Only a user's class is imported and inspected.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fl_crypt.config.components import locate_component
from fl_crypt.config.schema import Component, Config
from fl_crypt.system.errors import InputError

_FLOWER_PACKAGE = "flwr."
_POOLED_STRATEGY = "strategies.aggregation.pooled.Pooled"

# False for the mode whose training depends on the client ID.
_BUILT_IN_MODES = {
    "clients.plain.PlainClient": True,
    "clients.seda.SedaClient": True,
    "clients.blind.BlindClient": True,
    "clients.noisy.NoisyClient": False,
}
# False for a strategy whose guarantee does not cover the LDA head's sums.
_BUILT_IN_STRATEGIES = {
    "fl_crypt.methods.strategy.Strategy": True,
    "strategies.aggregation.ditto.Ditto": True,
    "strategies.aggregation.dp_fedavg.PrivateFedAvg": False,
    "strategies.aggregation.fedavg.FedAvg": True,
    "strategies.aggregation.fednova.FedNova": True,
    "strategies.aggregation.fedper.FedPer": True,
    "strategies.aggregation.fedprox.FedProx": True,
    "strategies.aggregation.finetuned.FineTuned": True,
    "strategies.aggregation.krum.Krum": False,
    "strategies.aggregation.local.Local": True,
    "strategies.aggregation.scaffold.Scaffold": True,
    _POOLED_STRATEGY: True,
}


@dataclass(frozen=True)
class _Capability:
    """A feature that a subclass loses by overriding any of `members` without `attribute`."""

    attribute: str
    members: tuple[str, ...]
    built_in_support: Mapping[str, bool]


_MODE_POOLING = _Capability("supports_pooling", ("train",), _BUILT_IN_MODES)
_MODE_HEAD_START = _Capability("supports_head_start", ("build", "train"), _BUILT_IN_MODES)
_STRATEGY_HEAD_START = _Capability(
    "supports_head_start",
    (
        "needs",
        "trainers",
        "contribute",
        "contribute_cohort",
        "step",
        "configure_train",
        "aggregate_train",
    ),
    _BUILT_IN_STRATEGIES,
)


def supports_head_start(config: Config) -> bool:
    """Return whether the LDA head would bypass neither the strategy nor the client mode."""
    return bool(
        _get_support(config.strategy, _STRATEGY_HEAD_START, config.code_dirs)
        and _get_support(config.client, _MODE_HEAD_START, config.code_dirs)
    )


def is_custom_personal_strategy(config: Config) -> bool:
    """Return whether the strategy is a user's class that sets `personal`."""
    target = str(config.strategy.get("_target_"))
    if target in _BUILT_IN_STRATEGIES or target.startswith(_FLOWER_PACKAGE):
        return False
    return bool(getattr(_import_class(config.strategy, config.code_dirs), "personal", False))


def validate_pooling(config: Config) -> None:
    """Reject `strategy=pooled` with a client mode whose training may depend on `turn.client`."""
    if config.strategy.get("_target_") != _POOLED_STRATEGY:
        return
    if _get_support(config.client, _MODE_POOLING, config.code_dirs) is False:
        raise InputError(
            "strategy=pooled trains on all shards as one client, so it would ignore client.ids and"
            f" any other use of turn.client in {config.client['_target_']}; choose another"
            " strategy, or set supports_pooling = True on a class that treats all clients equally"
        )


def _get_support(spec: Component, capability: _Capability, code_dirs: Sequence[str]) -> bool | None:
    """Return the support of the most derived class that determines it, or None if it is unknown."""
    target = str(spec.get("_target_"))
    is_supported = _get_library_support(target, spec, capability)
    if is_supported is not None:
        return is_supported
    component_class = _import_class(spec, code_dirs)
    if component_class is None:
        return None
    for base in getattr(component_class, "__mro__", ()):
        base_name = f"{base.__module__}.{base.__qualname__}"
        is_supported = _get_library_support(base_name, spec, capability)
        if is_supported is not None:
            return is_supported
        declared_support = vars(base).get(capability.attribute)
        if declared_support is not None:
            return bool(declared_support)
        if not vars(base).keys().isdisjoint(capability.members):
            break
    return False


def _import_class(spec: Component, code_dirs: Sequence[str]) -> object | None:
    """Return None if the import fails here. The server, which may be remote, reports that."""
    try:
        component_class: object = locate_component("component", spec, code_dirs)
    except InputError:
        return None
    return component_class


def _get_library_support(class_name: str, spec: Component, capability: _Capability) -> bool | None:
    """Return the support of one of fl-crypt's or Flower's classes, or None for any other class."""
    if class_name.startswith(_FLOWER_PACKAGE):
        return spec.get("_needs_") == "sum" and spec.get("_buffers_") != "median"
    return capability.built_in_support.get(class_name)
