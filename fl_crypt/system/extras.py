"""Optional dependencies: detecting a missing extra, and naming the command that installs it."""

import shlex
import sys
from importlib.util import find_spec

from fl_crypt.system.errors import InputError

# For each extra in pyproject.toml, the requirement that provides each of its modules.
EXTRAS = {
    "audit": {"skimage": "scikit-image>=0.24"},
    "blind": {"tenseal": "tenseal>=0.3.18,<0.4"},
    "gdcm": {"gdcm": "python-gdcm>=3.2"},
    "joblib": {"hydra_plugins.hydra_joblib_launcher": "hydra-joblib-launcher>=1.2"},
    "onnx": {
        "onnx": "onnx>=1.18",
        "onnxruntime": "onnxruntime>=1.22",
        "onnxscript": "onnxscript>=0.6",
    },
    "simulation": {"ray": "flwr[simulation]==1.42.*"},
}


def require_extra(extra: str, purpose: str) -> None:
    """Check that an extra is installed, without importing it. Call this before any long work.

    Args:
        extra: A key of `EXTRAS`.
        purpose: The feature that needs it, as the subject of the error message.

    Raises:
        InputError: A module is missing. The message has the command that installs it.
    """
    missing_requirements = [
        requirement for module, requirement in EXTRAS[extra].items() if not _is_installed(module)
    ]
    if missing_requirements:
        # Naming the requirements works from any directory, however fl-crypt itself was installed.
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing_requirements])
        raise InputError(f"{purpose} needs fl-crypt's `{extra}` extra; run: {command}")


def _is_installed(module: str) -> bool:
    package = module.rpartition(".")[0]  # find_spec raises if the parent package is missing
    return (not package or _is_installed(package)) and find_spec(module) is not None
