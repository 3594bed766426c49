"""Federated ViT fine-tuning, a key per client, and evaluation on encrypted images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_crypt.system import environment

environment.prepare_process()

# The public API. Each name is imported on first use, so that `--help` does not wait for torch.
_MODULE_BY_NAME = {
    "decrypt_images": "cipher.images",
    "encrypt_images": "cipher.images",
    "Key": "cipher.key",
    "decrypt_model": "cipher.vit",
    "encrypt_model": "cipher.vit",
    "rotate": "handover.key_rotation",
    "decrypt": "handover.predict",
    "predict": "handover.predict",
    "encrypt": "handover.queries",
    "classify": "inference.classify",
    "evaluate": "inference.evaluate",
    "export": "inference.export",
    "Classified": "inference.results",
    "Evaluation": "inference.results",
    "audit": "jobs.attacks",
    "robustness": "jobs.attacks",
    "resume": "jobs.commands",
    "inspect_data": "jobs.inspection",
    "run": "jobs.run",
    "identity": "keys.keystore",
    "Interval": "metrics.confidence_intervals",
    "report": "reporting.build",
    "FlCryptError": "system.errors",
}

__all__ = sorted(_MODULE_BY_NAME)

# For type checkers. A stub file cannot be the only list, because Flower's app bundle omits .pyi.
if TYPE_CHECKING:
    from fl_crypt.cipher.images import decrypt_images as decrypt_images
    from fl_crypt.cipher.images import encrypt_images as encrypt_images
    from fl_crypt.cipher.key import Key as Key
    from fl_crypt.cipher.vit import decrypt_model as decrypt_model
    from fl_crypt.cipher.vit import encrypt_model as encrypt_model
    from fl_crypt.handover.key_rotation import rotate as rotate
    from fl_crypt.handover.predict import decrypt as decrypt
    from fl_crypt.handover.predict import predict as predict
    from fl_crypt.handover.queries import encrypt as encrypt
    from fl_crypt.inference.classify import classify as classify
    from fl_crypt.inference.evaluate import evaluate as evaluate
    from fl_crypt.inference.export import export as export
    from fl_crypt.inference.results import Classified as Classified
    from fl_crypt.inference.results import Evaluation as Evaluation
    from fl_crypt.jobs.attacks import audit as audit
    from fl_crypt.jobs.attacks import robustness as robustness
    from fl_crypt.jobs.commands import resume as resume
    from fl_crypt.jobs.inspection import inspect_data as inspect_data
    from fl_crypt.jobs.run import run as run
    from fl_crypt.keys.keystore import identity as identity
    from fl_crypt.metrics.confidence_intervals import Interval as Interval
    from fl_crypt.reporting.build import report as report
    from fl_crypt.system.errors import FlCryptError as FlCryptError

    __version__: str


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("fl-crypt")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with environment.pause_gc():
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
