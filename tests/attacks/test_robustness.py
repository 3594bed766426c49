import foolbox
import pytest
import torch
from linear_problem import EPSILON, IMAGE_COUNT, create_linear_problem
from torch import nn

from fl_crypt.attacks.robustness import measure_robustness
from fl_crypt.attacks.table import Budget, build_robustness_results
from fl_crypt.models.classifier import Classifier


class ConstantPredictor(nn.Module):
    """Has the gradients of a two-class `model`, but always predicts class 0."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels) + torch.tensor([3.0, 0.0])


class Quantizer(nn.Module):
    """Masks gradients by rounding the pixels to 8 bits."""

    def forward(self, pixels):
        return (pixels * 255).round() / 255


@pytest.fixture
def run_attacks(cpu_hardware):
    """A function that returns the robustness results of two models, by default the linear one."""

    def run(problem, vit=None, student=None, **budget_fields):
        budget = Budget(epsilons=[EPSILON], **budget_fields)
        classifiers = {
            name: Classifier(nn.Identity(), model or problem.model, None)
            for name, model in (("vit", vit), ("student", student))
        }
        counts = measure_robustness(
            classifiers, problem.split, problem.class_count, budget, cpu_hardware, seed=0
        )
        return build_robustness_results([counts], budget, "full")

    return run


def get_accuracies(results):
    rows = results["robustness"]
    return {(row["model"], row["attack"], row["threat"]): row["accuracy"] for row in rows}


@pytest.mark.parametrize("attack", ["fgsm", "apgd", "square"])
def test_measure_robustness_finds_the_exact_accuracy_of_a_linear_model(run_attacks, attack):
    problem = create_linear_problem(2)
    expected = problem.robust_accuracy
    assert 0.2 < expected < 0.8

    results = run_attacks(problem, attacks=[attack], square_queries=1500)

    # ART's squares never cover the last row or column, which are 7 of these 16 pixels.
    tolerance = (1 - expected) / 2 if attack == "square" else 0
    accuracies = get_accuracies(results)
    for model in ("vit", "student"):
        assert expected <= accuracies[model, attack, "white_box"] <= expected + tolerance
        assert accuracies[model, "unbounded", "white_box"] == 0
    assert results["masked_gradients"] == []


def test_measure_robustness_is_no_weaker_than_foolbox_pgd(run_attacks):
    problem = create_linear_problem(5)
    foolbox_model = foolbox.PyTorchModel(problem.model, (0, 1), "cpu")
    _, _, is_misclassified = foolbox.attacks.PGD()(
        foolbox_model, problem.pixels, problem.labels, epsilons=EPSILON
    )
    foolbox_accuracy = 1 - is_misclassified.double().mean()

    accuracies = get_accuracies(run_attacks(problem, attacks=["pgd", "apgd"]))

    exact = problem.robust_accuracy
    assert exact <= accuracies["student", "pgd", "white_box"] <= foolbox_accuracy + 1 / IMAGE_COUNT
    assert exact <= accuracies["student", "worst", "white_box"] <= exact + 2 / IMAGE_COUNT


def test_measure_robustness_transfers_autopgd_from_a_vit_that_it_cannot_flip(run_attacks):
    problem = create_linear_problem(2)
    vit = ConstantPredictor(problem.model)

    accuracies = get_accuracies(run_attacks(problem, vit=vit, attacks=["apgd"], apgd_steps=20))

    assert accuracies["vit", "apgd", "transfer"] == accuracies["vit", "none", "transfer"] < 1
    assert accuracies["student", "apgd", "transfer"] == problem.robust_accuracy


def test_measure_robustness_exposes_gradient_masking(run_attacks):
    problem = create_linear_problem(2)
    student = nn.Sequential(Quantizer(), problem.model)

    results = run_attacks(problem, student=student, attacks=["fgsm"])

    accuracies = get_accuracies(results)
    assert accuracies["student", "fgsm", "white_box"] == 1
    worst_accuracy = accuracies["student", "worst", "white_box"]
    assert worst_accuracy == pytest.approx(problem.robust_accuracy, abs=0.05)
    unbounded_message, black_box_message = results["masked_gradients"]
    unbounded_accuracy = accuracies["student", "unbounded", "white_box"]
    assert unbounded_message.startswith(f"student: {unbounded_accuracy:.0%} of images are robust")
    assert "black-box attacks succeed" in black_box_message


def test_measure_robustness_does_not_call_an_unselected_vit(run_attacks):
    problem = create_linear_problem(2)

    results = run_attacks(
        problem,
        vit=nn.Module(),  # raises if it is called
        models=["student"],
        threats=["white_box"],
        attacks=["apgd", "square"],
        square_queries=50,
    )

    accuracies = get_accuracies(results)
    assert {(model, threat) for model, _, threat in accuracies} == {("student", "white_box")}
    assert accuracies["student", "worst", "white_box"] == problem.robust_accuracy
