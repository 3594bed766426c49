"""A run's reported privacy loss: it includes that of the initial weights, and never decreases."""

import json
from pathlib import Path

from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import Config
from fl_crypt.runs.directory import RESULTS_FILE, RunDirectory
from fl_crypt.runs.model_source import get_parent_run_directory
from fl_crypt.runs.results import Privacy, Results
from fl_crypt.runs.store import StoredRun
from fl_crypt.system import files
from fl_crypt.system.errors import InputError

ZERO_OUT_RELATION = (
    "one training image of a client zeroed out, with each client's image count public"
)

_EXPORTED_PRIVACY_FILE = "privacy.json"
_MODEL_CARD_MARKER = b"| exported by | fl-crypt "
_ROUNDING_TOLERANCE = 1e-9


def record_privacy(run: StoredRun, spent: Privacy) -> None:
    """Set `run.results["privacy"]`, without committing it or ever lowering its epsilon.

    Args:
        run: The run to update.
        spent: The privacy loss of the run's own rounds. That of its initial weights is added by
            basic composition.
    """
    total = spent.copy()
    prior = run.manifest.prior_privacy
    if prior:
        total["prior_epsilon"] = prior["epsilon"]
        total["epsilon"] += prior["epsilon"]
        total["delta"] += prior["delta"]
        if "replace_one_epsilon" in prior and "replace_one_epsilon" in total:
            total["replace_one_epsilon"] += prior["replace_one_epsilon"]
        else:
            total.pop("replace_one_epsilon", None)
    if "privacy" in run.results:
        total["epsilon"] = max(total["epsilon"], run.results["privacy"]["epsilon"])
    run.results["privacy"] = total


def get_incremental_epsilon(run: StoredRun) -> float:
    """Return the epsilon that the run's own rounds have spent, less a rounding tolerance."""
    if "privacy" not in run.results:
        return 0.0
    privacy = run.results["privacy"]
    return privacy["epsilon"] - privacy.get("prior_epsilon", 0.0) - _ROUNDING_TOLERANCE


def validate_budget(run: StoredRun, config: Config) -> None:
    """Raise InputError if `config` changes the run's budget to less than it has already spent."""
    key = "privacy.epsilon" if config.privacy else "strategy.epsilon"
    budget = _get_budget(config)
    spent = get_incremental_epsilon(run)
    if budget and budget != _get_budget(run.config) and budget < spent:
        raise InputError(
            f"{key}={budget:g} is below the epsilon of {spent:.3g} that the run has already spent"
        )


def load_prior_privacy(config: Config, relation: str) -> Privacy | None:
    """Return the privacy loss of the run that trained `config.model.name`.

    Args:
        config: The new run's config.
        relation: The adjacency relation of the new run's epsilon.

    Returns:
        None if no run trained that model, or if `model.public_data` is set.

    Raises:
        InputError: That run has no epsilon under the adjacency `relation`.
    """
    name = config.model.name
    if config.model.public_data or not name.startswith(LOCAL_MODEL_PREFIX):
        return None
    directory = Path(name.removeprefix(LOCAL_MODEL_PREFIX))
    run_directory = get_parent_run_directory(config.model)
    model_card = directory / "README.md"
    prior: Privacy | None = None
    if run_directory and (run_directory / RESULTS_FILE).exists():
        contents = RunDirectory(run_directory).read()
        prior = _get_model_privacy(contents.config, contents.results)
    elif (directory / _EXPORTED_PRIVACY_FILE).exists():
        prior = json.loads((directory / _EXPORTED_PRIVACY_FILE).read_bytes())
    elif not (model_card.is_file() and _MODEL_CARD_MARKER in model_card.read_bytes()):
        return None
    if not prior or prior["neighbours"] != relation:
        raise InputError(
            f"model.name={name} was trained by a run that has no epsilon for the adjacency relation"
            f" '{relation}', so this run's epsilon would not cover the weights; if that run saw"
            " only public data, set model.public_data=true"
        )
    return prior


def export_model_privacy(config: Config, results: Results, directory: Path) -> None:
    """Write the privacy loss of a run's model beside its export, for `load_prior_privacy`."""
    text = json.dumps(_get_model_privacy(config, results))
    files.write_bytes(directory / _EXPORTED_PRIVACY_FILE, text.encode())


def list_coverage_gaps(results: Results) -> list[str]:
    """Return what the epsilon of a run stored by an earlier release does not cover."""
    manifest = results.get("manifest", {})
    settings = manifest.get("settings", {})
    if "privacy" not in results or manifest.get("is_privacy_checked"):
        return []
    gaps = []
    if str(settings.get("model.name")).startswith(LOCAL_MODEL_PREFIX):
        gaps.append("The epsilon does not cover the training of the model that it started from.")
    drops_patches = settings.get("train.patch_drop") and settings.get("train.mode") != "head"
    if settings.get("privacy.epsilon") and (settings.get("train.augment") or drops_patches):
        gaps.append(
            "The epsilon is not valid: the release that began this run shared the randomness of"
            " augmentation between images. Train it again."
        )
    return gaps


def _get_model_privacy(config: Config, results: Results) -> Privacy | None:
    privacy: Privacy | None = results.get("privacy")
    if list_coverage_gaps(results):
        return None
    if not privacy or not config.privacy:
        return None if results.get("personal") else privacy
    return privacy | {"neighbours": ZERO_OUT_RELATION}


def _get_budget(config: Config) -> float | None:
    return config.privacy.epsilon if config.privacy else config.strategy.get("epsilon")
