"""The adapter from Hydra's and OmegaConf's exceptions to one-line InputErrors.

Hydra distinguishes several errors only by their text. No other module depends on that text.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fl_crypt.config.suggestions import UnknownKeyError
from fl_crypt.jobs.config_source import create_nesting_error
from fl_crypt.system.errors import InputError

MISSING_HEADER_MESSAGE = "an experiment file must have `# @package _global_` as its first line"

_RESOLVER_ERROR_PREFIX = "InputError raised while resolving interpolation: "
_UNKNOWN_KEY = re.compile(r"Could not override '(?P<key>.*?)'\.")
_SWEEP_OVERRIDE = re.compile(r"(Ambiguous value for argument|Sweep parameters) '(?P<override>.*)'")


@contextmanager
def translate_hydra_errors() -> Iterator[None]:
    """Convert an error from composing or resolving a config in the block to an InputError."""
    try:
        yield
    except MissingConfigException as error:
        choices = f"; choose from {', '.join(error.options)}" if error.options else ""
        raise InputError(f"there is no config {error.missing_cfg_file}{choices}") from None
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise _parse_error_text(str(error) or str(error.__cause__)) from None
    except RecursionError:  # YAML aliases can nest without brackets
        raise create_nesting_error("the config") from None


def _parse_error_text(text: str) -> InputError:
    first_line = text.splitlines()[0].removeprefix(_RESOLVER_ERROR_PREFIX)
    if "@experiment." in first_line:
        return InputError(MISSING_HEADER_MESSAGE)
    if match := _UNKNOWN_KEY.match(first_line):
        return UnknownKeyError(match["key"])
    if match := _SWEEP_OVERRIDE.match(first_line):
        return InputError(
            f"{match['override']} has several values: sweep them with `run -m`, or list them in []"
        )
    return InputError(first_line)
