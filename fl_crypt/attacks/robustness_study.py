"""`fl-crypt robustness`: robust accuracy, model extraction, detection and cost of a stored run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from fl_crypt.attacks.adversarial import AdversarialAttack
from fl_crypt.attacks.model_extraction import train_surrogate
from fl_crypt.attacks.model_wrappers import DeviceLockedModel
from fl_crypt.attacks.robustness import measure_robustness
from fl_crypt.attacks.table import Budget, build_robustness_results, merge_results
from fl_crypt.config.schema import format_validation_error
from fl_crypt.data.dataset import Split
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.profiling import profile_model
from fl_crypt.modes import VIT
from fl_crypt.runs.loader import TrainedRun, open_run
from fl_crypt.runs.results import Results
from fl_crypt.seda.config import ENSEMBLE
from fl_crypt.seda.ensemble import compute_detector_roc, compute_disagreement
from fl_crypt.system import progress
from fl_crypt.system.errors import InputError
from fl_crypt.system.process_state import restore_process_state
from fl_crypt.system.seeding import derive_seed
from fl_crypt.training import batching, loops


@restore_process_state()
def run_robustness_study(
    run_dir: str | Path, *, extraction_queries: int, **settings: Any
) -> Results:
    """Evaluate a finished run's models against adversarial examples and model extraction.

    The results are added to results.json. Models that are not attacked keep their earlier rows.

    Args:
        run_dir: The directory of a finished run.
        extraction_queries: The number of predictions on which each model's surrogate is trained.
            0 skips model extraction, the detector and the cost measurements.
        settings: Any fields of a `Budget`, such as `epsilons=[8 / 255]`.

    Returns:
        The content of results.json.

    Raises:
        InputError: If an argument is invalid, or `run_dir` is not a finished run.
    """
    try:
        budget = Budget(**settings)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    if not isinstance(extraction_queries, int) or extraction_queries < 0:
        raise InputError(
            f"extraction_queries={extraction_queries!r}: it must be 0 or a positive integer"
        )
    with open_run(run_dir) as run:
        model_names = budget.select_models(list(run.models))
        test_split = run.data.test.select(slice(budget.examples))
        class_count = len(run.task.classes)
        progress.get_reporter().start_task("Attacking", len(test_split))
        counts = measure_robustness(
            run.create_classifiers(), test_split, class_count, budget, run.hardware, run.config.seed
        )
        robustness_results = build_robustness_results([counts], budget, "full")
        run.add_results(merge_results(run.results, robustness_results))

        if extraction_queries:
            attack = AdversarialAttack("pgd", budget.epsilons[0], budget.pgd_steps, class_count)
            classifiers = {
                name: classifier
                for name, classifier in run.create_classifiers().items()
                if name in model_names
            }
            extraction_results = measure_extraction_cost_and_detection(
                run, classifiers, test_split, attack, extraction_queries
            )
            run.add_results(merge_results(run.results, extraction_results))
        return run.results


@torch.no_grad()
def measure_extraction_cost_and_detection(
    run: TrainedRun,
    classifiers: dict[str, Classifier],
    test_split: Split,
    attack: AdversarialAttack,
    query_count: int,
) -> dict[str, Any]:
    """Measure each model's extractability and inference cost, and the ensemble's detector.

    Args:
        run: The run that provides the ViT, the query images, the hardware and the seed.
        classifiers: The models to measure, by name.
        test_split: The images on which the surrogates and the detector are evaluated.
        attack: Generates the adversarial examples, on the run's ViT.
        query_count: The number of training images on which each surrogate is trained.

    Returns:
        The fields `extraction` and `cost` of results.json, and with an ensemble, `detector`.
    """
    hardware = run.hardware
    seed = derive_seed(run.config.seed, "extraction")
    pixels = batching.load_pixels(test_split, slice(None), hardware.device)
    labels = batching.load_labels(test_split, slice(None), hardware.device)
    clean_batches = pixels.split(hardware.eval_batch_size)
    label_batches = labels.split(hardware.eval_batch_size)
    with hardware.use_seed(seed):
        vit = DeviceLockedModel(run.create_classifiers()[VIT])
        adversarial_batches = [
            attack(vit, batch_pixels, batch_labels)
            for batch_pixels, batch_labels in zip(clean_batches, label_batches, strict=True)
        ]

    queries = run.data.train.select(slice(query_count))
    extraction_rows = []
    for name, classifier in classifiers.items():
        target_probabilities = loops.predict_logits(classifier, queries, hardware).softmax(1)
        surrogate = train_surrogate(queries, target_probabilities, hardware, seed)
        clean_predictions = _predict_labels(surrogate, clean_batches)
        adversarial_predictions = _predict_labels(surrogate, adversarial_batches)
        target_predictions = _predict_labels(classifier, clean_batches)
        extraction_rows.append(
            {
                "model": name,
                "queries": len(queries),
                "accuracy": _compute_agreement(clean_predictions, labels),
                "agreement": _compute_agreement(clean_predictions, target_predictions),
                "attacked_accuracy": _compute_agreement(adversarial_predictions, labels),
                "epsilon": attack.epsilon,
                "examples": len(test_split),
            }
        )
    cost_rows = [
        {"model": name, **profile_model(classifier, clean_batches[0], hardware)}
        for name, classifier in classifiers.items()
    ]
    results: dict[str, Any] = {"extraction": extraction_rows, "cost": cost_rows}

    if ENSEMBLE in classifiers:
        roc = compute_detector_roc(
            _compute_detector_scores(classifiers[ENSEMBLE], clean_batches),
            _compute_detector_scores(classifiers[ENSEMBLE], adversarial_batches),
        )
        results["detector"] = {"attack": attack.name, "epsilon": attack.epsilon, **roc}
    return results


def _predict_labels(classifier: Classifier, batches: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([classifier(pixels) for pixels in batches]).argmax(1)


def _compute_agreement(labels: torch.Tensor, reference_labels: torch.Tensor) -> float:
    # Divided in Python, since MPS has no float64.
    return int((labels == reference_labels).sum()) / len(labels)


def _compute_detector_scores(classifier: Any, batches: Sequence[torch.Tensor]) -> torch.Tensor:
    scores = []
    for pixels in batches:
        member_logits = classifier.network.compute_member_logits(classifier.preprocess(pixels))
        scores.append(compute_disagreement(member_logits))
    return torch.cat(scores)
