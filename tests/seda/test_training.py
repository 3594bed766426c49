import foolbox
import torch
import torch.nn.functional as F

from fl_crypt.seda.adversarial import generate_adversarial_examples
from fl_crypt.seda.training import compute_distillation_loss


def test_compute_distillation_loss_is_the_scaled_kl_divergence():
    student_logits, teacher_logits = torch.randn(2, 5, 4)
    temperature = 4
    divergence = F.kl_div(
        (student_logits / temperature).log_softmax(1),
        (teacher_logits / temperature).softmax(1),
        reduction="batchmean",
    )

    losses = compute_distillation_loss(student_logits, teacher_logits / temperature, temperature)

    torch.testing.assert_close(losses.mean(), temperature**2 * divergence)


def test_generate_adversarial_examples_matches_foolbox_without_parameter_gradients(vit):
    pixels = torch.rand(4, 3, 16, 24)
    labels = torch.tensor([0, 1, 2, 0])

    actual = generate_adversarial_examples(vit, pixels, labels, epsilon=0.03, step_count=1)

    assert all(parameter.grad is None for parameter in vit.parameters())
    foolbox_model = foolbox.PyTorchModel(vit, (0, 1), device="cpu")
    expected = foolbox.attacks.FGSM().run(foolbox_model, pixels, labels, epsilon=0.03)
    torch.testing.assert_close(actual, expected)
