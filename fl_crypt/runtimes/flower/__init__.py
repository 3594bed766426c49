"""Flower's SuperLink, SuperNode and app processes, assembled to reject unauthenticated callers.

Only this package and `fl_crypt.runtimes.grid` use Flower's private API, which is stable because
Flower's version is pinned.
"""

import inspect
import traceback
from functools import partial
from types import ModuleType

_INITIAL_PULL_BACKOFF_SECONDS = 0.02
# The modules in which Flower calls a ClientApp.
_SIMULATION_ACTOR_MODULE = "flwr.simulation.ray_transport.ray_actor"
_CLIENTAPP_PROCESS_MODULE = "flwr.supernode.runtime.run_clientapp"


def is_called_by_simulation_engine() -> bool:
    """Return whether an actor of Flower's simulation engine is on this thread's call stack.

    The engine gives its nodes a fixed node config, so it cannot declare `trust-jobs` there. The
    call stack identifies the launcher of the ClientApp, and no message or run config affects it.
    """
    return _SIMULATION_ACTOR_MODULE in _get_calling_modules()


def is_called_by_flower() -> bool:
    """Return whether the ClientApp runs in a simulation actor or in `flwr-clientapp`."""
    return bool(_get_calling_modules() & {_SIMULATION_ACTOR_MODULE, _CLIENTAPP_PROCESS_MODULE})


def patch_attribute(target: object, name: str, value: object) -> None:
    """Replace the attribute `name` of a Flower module or object.

    Raises:
        AttributeError: If `target` has no such attribute, as after a change of Flower's version.
    """
    getattr(target, name)
    setattr(target, name, value)


def shorten_pull_backoff(module: ModuleType) -> None:
    """Make the `pull_objects` that `module` has imported retry sooner than after one second.

    A message is announced before its arrays are uploaded, so the first pull often fails.
    """
    pull_objects = partial(module.pull_objects, initial_backoff=_INITIAL_PULL_BACKOFF_SECONDS)
    patch_attribute(module, "pull_objects", pull_objects)


def _get_calling_modules() -> set[str]:
    frames = traceback.walk_stack(inspect.currentframe())
    return {frame.f_globals.get("__name__", "") for frame, _ in frames}
