"""fl-crypt's robustness evaluation against direct fp32 calls to Foolbox and ART, on a finished run.

python scripts/benchmarks/attacks.py RUN [--examples N] [--square-queries N]

The baseline uses the same frozen models, objectives and budgets, and also crafts each transfer
attack only once. It runs each attack to its last step, as the libraries do.
"""

import time
from dataclasses import replace
from pathlib import Path

import torch
from harness import create_parser

from fl_crypt.attacks.adversarial import AdversarialAttack
from fl_crypt.attacks.model_wrappers import DeviceLockedModel, TargetModel
from fl_crypt.attacks.robustness import measure_robustness
from fl_crypt.attacks.table import TRANSFER, WHITE_BOX, AttackKey, Budget
from fl_crypt.modes import VIT
from fl_crypt.reporting.console import print_table
from fl_crypt.reporting.formatting import format_percent
from fl_crypt.runs.loader import TrainedRun, open_run
from fl_crypt.training import batching


@torch.no_grad()
def run_baseline(run: TrainedRun, budget: Budget) -> dict[AttackKey, int]:
    """Return the number of robustly classified images for each model, attack and threat model."""
    device = run.hardware.device
    class_count = len(run.task.classes)
    (epsilon,) = budget.epsilons
    pixels = batching.load_pixels(run.data.test, slice(budget.examples), device)
    labels = batching.load_labels(run.data.test, slice(budget.examples), device)
    targets = {name: TargetModel(model, device) for name, model in run.create_classifiers().items()}

    def get_robust_mask(target: TargetModel, images: torch.Tensor) -> torch.Tensor:
        return (target(pixels).argmax(1) == labels) & (target(images).argmax(1) == labels)

    def attack_objective(
        target: TargetModel, objective: str, attack: AdversarialAttack
    ) -> torch.Tensor:
        correct_mask = get_robust_mask(target, pixels)  # misclassified images are not attacked

        def compute_logits(images: torch.Tensor) -> torch.Tensor:
            return target.compute_attack_logits(images.to(device), labels[correct_mask], objective)[
                0
            ]

        adversarial = pixels.clone()
        adversarial[correct_mask] = attack(
            DeviceLockedModel(compute_logits), pixels[correct_mask], labels[correct_mask]
        )
        return get_robust_mask(target, adversarial)

    counts = {}
    for attack_name in budget.attacks:
        step_count = budget.get_step_count(attack_name)
        attack = AdversarialAttack(attack_name, epsilon, step_count, class_count)
        transfer_images = attack(DeviceLockedModel(targets[VIT]), pixels, labels)
        for name, target in targets.items():
            transfer_mask = get_robust_mask(target, transfer_images)
            if name == VIT:
                white_box_mask = transfer_mask
            elif attack_name == "square":
                adversarial = attack(DeviceLockedModel(target), pixels, labels)
                white_box_mask = get_robust_mask(target, adversarial)
            else:
                masks = [
                    attack_objective(target, objective, attack) for objective in target.objectives
                ]
                white_box_mask = torch.stack(masks).all(0)
            if attack_name == "apgd" and class_count > 2:
                dlr_attack = replace(attack, loss="difference_logits_ratio")
                white_box_mask = white_box_mask & attack_objective(target, "mean", dlr_attack)
            counts[AttackKey(name, attack_name, epsilon, TRANSFER)] = int(transfer_mask.sum())
            counts[AttackKey(name, attack_name, epsilon, WHITE_BOX)] = int(white_box_mask.sum())
    return counts


def main() -> None:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("run_dir", type=Path, help="a finished run")
    add("--examples", type=int, default=32, help="test images to attack")
    add("--epsilon", type=float, default=0.03, help="the L-infinity bound")
    add("--attacks", nargs="+", default=["fgsm", "pgd", "apgd", "square"], help="attacks to run")
    add("--square-queries", type=int, default=5000, help="queries of the Square attack")
    options = parser.parse_args()
    budget = Budget(
        epsilons=(options.epsilon,),
        examples=options.examples,
        attacks=options.attacks,
        square_queries=options.square_queries,
    )

    with open_run(options.run_dir) as run:
        test_split = run.data.test.select(slice(budget.examples))
        class_count = len(run.task.classes)
        # fl-crypt runs first, so that its time includes the import of the attack libraries.
        start_time = time.perf_counter()
        models = run.create_classifiers()
        attack_counts = measure_robustness(models, test_split, class_count, budget, run.hardware, 0)
        baseline_start_time = time.perf_counter()
        baseline_counts = run_baseline(run, budget)
        end_time = time.perf_counter()

    counts = dict(attack_counts.correct)
    rows = []
    for key, baseline_count in baseline_counts.items():
        if key in counts:
            accuracies = [count / len(test_split) for count in (counts[key], baseline_count)]
            rows.append([key.model, key.attack, key.threat, *map(format_percent, accuracies)])
    print_table(["model", "attack", "threat", "fl-crypt", "baseline"], rows)
    print(
        f"fl-crypt took {baseline_start_time - start_time:.0f} s,"
        f" and the baseline {end_time - baseline_start_time:.0f} s"
    )


if __name__ == "__main__":
    main()
