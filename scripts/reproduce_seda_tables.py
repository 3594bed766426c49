"""The SEDA paper's tables on any data set.

python scripts/reproduce_seda_tables.py OUTPUT [OVERRIDES] [--heads cnn mlp]

The tables cover ensemble size, adversarial training, distillation, model extraction and cost.
OVERRIDES are as for `fl-crypt run client=seda`. A run that is already in OUTPUT is reused.
"""

import argparse
import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import fl_crypt
from fl_crypt.attacks.adversarial import AdversarialAttack
from fl_crypt.attacks.robustness import measure_robustness
from fl_crypt.attacks.robustness_study import measure_extraction_cost_and_detection
from fl_crypt.attacks.table import Budget, build_robustness_results
from fl_crypt.models.classifier import Classifier
from fl_crypt.modes import VIT
from fl_crypt.reporting.attack_tables import build_extraction_table, build_records_table
from fl_crypt.reporting.console import print_robustness, print_table
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.runs.results import Results
from fl_crypt.seda.config import ENSEMBLE, STUDENT
from fl_crypt.seda.ensemble import build_ensemble_classifier

SEDA_OVERRIDES = ["client=seda", "encryption=none", "~hooks.robustness"]


def run_or_resume(run_directory: Path, *overrides: str) -> TrainedRun:
    if run_directory.exists():
        fl_crypt.resume(run_directory)
    else:
        fl_crypt.run([*SEDA_OVERRIDES, f"output_dir={run_directory}", *overrides])
    return TrainedRun(RunDirectory(run_directory))


def build_ensembles_by_size(run: TrainedRun) -> dict[int, Classifier]:
    """Return the ensemble of the first m heads, for each m. The heads train independently."""
    full_ensemble: Any = run.create_classifiers()[ENSEMBLE].network
    ensembles = {}
    for head_count in range(1, full_ensemble.settings.m + 1):
        heads = copy.deepcopy(full_ensemble.heads)
        heads.members = heads.members[:head_count]
        heads.accuracy = heads.accuracy[[*range(head_count), -1]]  # the last entry is the ViT's
        settings = replace(full_ensemble.settings, m=head_count)
        ensembles[head_count] = build_ensemble_classifier(
            run.models[VIT], heads, settings, run.hardware
        )
    return ensembles


def measure_variants(options: argparse.Namespace, budget: Budget) -> Results:
    """Fine-tune one ViT, train each variant of SEDA on it, and attack all the models."""
    vit_run = run_or_resume(
        options.output / "vit", *options.overrides, "client.ensemble=null", "client.student=null"
    )
    frozen_vit_overrides = [
        *options.overrides,
        f"model.name='local-dir:{vit_run.directory.private}/model'",
        "model.pretrained=true",
        "client.fine_tune=false",
    ]
    student_run = run_or_resume(
        options.output / "student",
        *frozen_vit_overrides,
        "client.ensemble=null",
        "client.student.teacher=vit",
        "client.adversarial.enabled=false",
    )
    students = {"student of the ViT": student_run.create_classifiers()[STUDENT]}
    all_ensembles = {}
    full_ensembles = {}
    for head in options.heads:
        for phase, is_adversarial in (("before", "false"), ("after", "true")):
            run = run_or_resume(
                options.output / f"{head}-{phase}",
                *frozen_vit_overrides,
                f"client.ensemble.head={head}",
                f"client.adversarial.enabled={is_adversarial}",
            )
            for head_count, ensemble in build_ensembles_by_size(run).items():
                all_ensembles[f"{head} m={head_count}, {phase}"] = ensemble
            full_ensembles[f"{head} ensemble, {phase}"] = run.create_classifiers()[ENSEMBLE]
            students[f"student of {head}, {phase}"] = run.create_classifiers()[STUDENT]

    vit = vit_run.create_classifiers()
    test_split = vit_run.data.test.select(slice(budget.examples))
    class_count = len(vit_run.task.classes)
    counts = measure_robustness(
        vit | all_ensembles | students,
        test_split,
        class_count,
        budget,
        vit_run.hardware,
        vit_run.config.seed,
    )
    results = build_robustness_results([counts], budget, "full")
    attack = AdversarialAttack("pgd", budget.epsilons[0], budget.pgd_steps, class_count)
    return results | measure_extraction_cost_and_detection(
        vit_run, vit | full_ensembles | students, test_split, attack, options.queries
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("output", type=Path, help="the directory for the runs and tables.json")
    add("overrides", nargs="*", help="as for fl-crypt run")
    add("--heads", nargs="+", default=["cnn", "mlp"], help="architectures of the ensemble's heads")
    add("--attacks", nargs="+", default=["fgsm", "pgd", "apgd"], help="attacks to run")
    add("--epsilons", nargs="+", type=float, default=[0.03, 0.003], help="L-infinity bounds")
    add("--examples", type=int, default=256, help="test images to attack")
    add("--queries", type=int, default=2000, help="queries for model extraction")
    options = parser.parse_args()

    budget = Budget(attacks=options.attacks, epsilons=options.epsilons, examples=options.examples)
    results = measure_variants(options, budget)
    (options.output / "tables.json").write_text(json.dumps(results, indent=1))

    print("Ensemble size and distillation, before and after adversarial training")
    print_robustness(results)
    print("Extraction")
    print_table(*build_extraction_table(results["extraction"]))
    print("Cost")
    print_table(*build_records_table(results["cost"]))


if __name__ == "__main__":
    main()
