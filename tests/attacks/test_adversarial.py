import pytest
import torch
from linear_problem import EPSILON, create_linear_problem

from fl_crypt.attacks.adversarial import AdversarialAttack, validate_perturbation
from fl_crypt.attacks.model_wrappers import ForwardCachingModel
from fl_crypt.system.errors import RunError
from fl_crypt.system.seeding import seed_global_generators


@pytest.mark.parametrize("image_count", [1, 64])
def test_autopgd_maximises_the_loss_of_robust_and_misclassified_images(image_count):
    problem = create_linear_problem(2)
    assert problem.robust_accuracy > 0.2
    pixels = problem.pixels[:image_count]
    labels = problem.labels[:image_count].clone()
    labels[::4] = 1 - labels[::4]
    attack = AdversarialAttack("apgd", EPSILON, step_count=20, class_count=2)

    with seed_global_generators(0):
        actual = attack(ForwardCachingModel(problem.model), pixels, labels)

    # With two classes, the loss is highest at one corner of the L-infinity ball.
    weight = problem.model[1].weight
    gradient_sign = (weight[1 - labels] - weight[labels]).sign().view_as(pixels)
    torch.testing.assert_close(actual, pixels + EPSILON * gradient_sign, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("clean", "adversarial"), [(0.5, 0.54), (0.5, float("nan")), (0.0, -0.01), (1.0, 1.01)]
)
def test_validate_perturbation_rejects_an_example_out_of_bounds(clean, adversarial):
    with pytest.raises(RunError, match="perturbation budget"):
        validate_perturbation(torch.tensor([adversarial]), torch.tensor([clean]), epsilon=0.03)
