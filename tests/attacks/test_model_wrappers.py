import torch
from linear_problem import EPSILON, create_linear_problem

from fl_crypt.attacks.adversarial import AdversarialAttack
from fl_crypt.attacks.model_wrappers import DeviceLockedModel, ForwardCachingModel
from fl_crypt.system.seeding import seed_global_generators


def run_autopgd(wrapper_class):
    """Return AutoPGD's adversarial examples through this wrapper, and the forward pass count."""
    problem = create_linear_problem(5)
    forward_calls = []
    problem.model.register_forward_hook(lambda *_: forward_calls.append(None))
    attack = AdversarialAttack("apgd", EPSILON, step_count=50, class_count=5)
    with seed_global_generators(0):
        adversarial = attack(wrapper_class(problem.model), problem.pixels, problem.labels)
    return adversarial, len(forward_calls)


def test_forward_caching_model_gives_the_same_examples_with_fewer_passes():
    expected, uncached_pass_count = run_autopgd(DeviceLockedModel)

    actual, cached_pass_count = run_autopgd(ForwardCachingModel)

    assert torch.equal(actual, expected)
    assert cached_pass_count < 0.65 * uncached_pass_count
