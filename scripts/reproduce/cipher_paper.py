"""Tables 1 and 2 and figures 5 and 7 of the block-wise encryption paper, from a finished run.

python scripts/reproduce/cipher_paper.py RUN OUTPUT

Figure 5 shows the run's own test images.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure

from fl_crypt import encrypt_images
from fl_crypt.attacks.cipher_audit import CipherAudit
from fl_crypt.attacks.image_similarity import normalize_for_display, save_image_grid
from fl_crypt.modes import VIT
from fl_crypt.reporting.console import print_table
from fl_crypt.reporting.formatting import format_percent
from fl_crypt.runs.loader import open_run
from fl_crypt.training import batching, loops

PAPER_ACCURACY = "99.03%"
PAPER_NO_KEY_ACCURACY = "9.06%"
FIGURE_IMAGE_COUNT = 8


def print_tables(
    baseline_accuracy: float, encrypted_accuracy: float, no_key_accuracy: float, example_count: int
) -> None:
    encrypted_row = ["encrypted", format_percent(encrypted_accuracy), PAPER_ACCURACY]
    print(f"Table 1, on {example_count} test images")
    baseline_row = ["baseline", format_percent(baseline_accuracy), PAPER_ACCURACY]
    print_table(["ViT", "fl-crypt", "paper"], [baseline_row, encrypted_row])
    print("Table 2: the encrypted model")
    no_key_row = ["plaintext", format_percent(no_key_accuracy), PAPER_NO_KEY_ACCURACY]
    print_table(["test images", "fl-crypt", "paper"], [no_key_row, encrypted_row])


def plot_wrong_key_accuracies(
    accuracies: list[float], images_per_key: int, correct_key_accuracy: float, class_count: int
) -> Figure:
    figure = Figure(figsize=(4.5, 4), layout="constrained")
    axes = figure.subplots()
    label = f"{len(accuracies)} random keys, {images_per_key} images each"
    axes.boxplot([100 * accuracy for accuracy in accuracies], tick_labels=[label], widths=0.4)
    axes.axhline(100 * correct_key_accuracy, color="tab:green", label="correct key")
    axes.axhline(100 / class_count, color="grey", linestyle=":", label="chance")
    axes.set(ylim=(0, 100), ylabel="Accuracy of the encrypted model, %")
    axes.legend(loc="center right")
    return figure


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run_dir", type=Path, help="a finished run")
    parser.add_argument("output", type=Path, help="the directory for the figures")
    parser.add_argument("--examples", type=int, default=1000, help="test images for the tables")
    parser.add_argument("--per-key", type=int, default=50, help="test images per random key")
    options = parser.parse_args()

    with open_run(options.run_dir) as run, run.hardware.use_full_precision():
        test_split = run.data.test.select(slice(options.examples))
        classifier = run.create_classifiers()[VIT]
        audit = CipherAudit(run, VIT, "orthogonal", test_split, public_model=None)
        logits = loops.predict_logits(classifier, test_split, run.hardware)
        baseline_accuracy = loops.evaluate_logits(logits, test_split).correct / len(test_split)
        encrypted_accuracy = audit.measure_accuracy(audit.key)
        no_key_accuracy = audit.measure_accuracy(None)
        wrong_key_accuracies = audit.measure_wrong_key_accuracies(options.per_key)
        preprocess = classifier.preprocess
        pixels = batching.load_pixels(test_split, slice(FIGURE_IMAGE_COUNT), run.hardware.device)
        images = preprocess(pixels)

    print_tables(baseline_accuracy, encrypted_accuracy, no_key_accuracy, len(test_split))
    print(
        f"Random keys: mean {fmean(wrong_key_accuracies):.1%}, best {max(wrong_key_accuracies):.1%}"
    )

    image_rows = {"plaintext": (images * preprocess.std + preprocess.mean).cpu()}
    for patch_size in (8, 16):
        encrypted_images = encrypt_images(images.cpu(), audit.key, patch_size)
        image_rows[f"p = {patch_size}"] = normalize_for_display(encrypted_images)
    save_image_grid(image_rows, options.output / "figure-5.png", private=False)

    images_per_key = min(options.per_key, len(test_split))
    figure = plot_wrong_key_accuracies(
        wrong_key_accuracies, images_per_key, encrypted_accuracy, len(run.task.classes)
    )
    figure.savefig(options.output / "figure-7.png", dpi=150)


if __name__ == "__main__":
    main()
