from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from fl_crypt import Key, encrypt_images, encrypt_model
from fl_crypt.models.optimized_vit import OptimizedViT
from fl_crypt.seda.config import EnsembleConfig
from fl_crypt.seda.ensemble import Ensemble, compute_detector_roc, compute_disagreement
from fl_crypt.seda.heads import EnsembleHeads

CONFIG = EnsembleConfig(
    rounds=1, epochs=1, lr=1e-3, batch_size=8, head="cnn", m=3, vote="majority", subset=2
)
HEAD_KINDS = ["cnn", "mlp", "resnet_ft", "resnet_tl", "resnet_ft_cnn", "resnet_tl_cnn"]

# The probabilities of three heads and the ViT.
DISPUTED_PROBABILITIES = [[0.4, 0.3, 0.3], [0.4, 0.3, 0.3], [0, 1, 0], [0, 0.4, 0.6]]
TIED_PROBABILITIES = [[0.5, 0.1, 0.4], [0.5, 0.1, 0.4], [0, 0, 1], [0, 0, 1]]


@pytest.fixture
def heads(vit):
    return EnsembleHeads(vit, "cnn", head_count=3, pretrained=False)


@pytest.fixture
def build_ensemble(cpu_hardware):
    def build(vit, heads, **config_fields):
        config = replace(CONFIG, **config_fields)
        return Ensemble(OptimizedViT(vit, cpu_hardware), heads, config).eval()

    return build


def test_compute_member_logits_feeds_the_heads_the_feature_maps_of_timm(build_ensemble, vit, heads):
    images = torch.randn(2, 3, 16, 24)
    feature_maps = vit.forward_intermediates(images, indices=[0, 1, 2], intermediates_only=True)
    head_logits = [head(grid) for head, grid in zip(heads.members, feature_maps, strict=True)]
    expected = torch.stack([*head_logits, vit(images)])

    torch.testing.assert_close(build_ensemble(vit, heads).compute_member_logits(images), expected)


@pytest.mark.parametrize("kind", HEAD_KINDS)
def test_encrypted_ensemble_matches_the_plaintext_one(build_ensemble, vit, kind):
    images = torch.randn(2, 3, 16, 24)
    key = Key.generate()
    heads = EnsembleHeads(vit, kind, head_count=1, pretrained=False)
    expected = build_ensemble(vit, heads, m=1).compute_member_logits(images)
    encrypted_ensemble = build_ensemble(encrypt_model(vit, key), heads, m=1)
    ciphertexts = encrypt_images(images, key, 4)
    permuted_grid_logits = encrypted_ensemble.compute_member_logits(ciphertexts)[0]

    heads.load_state_dict(heads.keyed_tensors(key), strict=False)

    actual = encrypted_ensemble.compute_member_logits(ciphertexts)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert (permuted_grid_logits - expected[0]).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("vote", "probabilities", "expected_label"),
    [
        ("majority", DISPUTED_PROBABILITIES, 0),
        ("average", DISPUTED_PROBABILITIES, 1),
        ("weighted", DISPUTED_PROBABILITIES, 2),
        ("majority", TIED_PROBABILITIES, 2),
    ],
)
def test_aggregate_votes_selects_the_class(
    build_ensemble, vit, heads, vote, probabilities, expected_label
):
    heads.accuracy = torch.tensor([0.3, 0.3, 0.5, 0.9])
    member_logits = torch.tensor(probabilities).clamp(min=1e-6).log()[:, None]
    ensemble = build_ensemble(vit, heads, vote=vote)

    assert ensemble.aggregate_votes(member_logits).argmax() == expected_label


def test_aggregate_votes_applies_vit_weight(build_ensemble, vit, heads):
    probabilities = torch.tensor([[0.8, 0.2], [0.6, 0.4], [0.7, 0.3], [0.1, 0.9]])
    ensemble = build_ensemble(vit, heads, vote="average", vit_weight=2)

    actual = ensemble.aggregate_votes(probabilities.log()[:, None]).exp()

    torch.testing.assert_close(actual, torch.tensor([[0.46, 0.54]]))


def test_aggregate_votes_samples_the_vit_and_a_subset_of_heads(build_ensemble, vit, heads):
    member_logits = 9 * torch.eye(4)[:, None].expand(4, 300, 4)  # member i votes for class i
    ensemble = build_ensemble(vit, heads, vote="random")

    has_voted = ensemble.aggregate_votes(member_logits).exp() > 0.1

    assert has_voted[:, -1].all()
    assert (has_voted.sum(dim=1) == 3).all()
    assert has_voted[:, :3].float().mean(0).tolist() == pytest.approx([2 / 3] * 3, abs=0.1)


def test_compute_disagreement_is_the_norm_of_the_pairwise_kl_divergences():
    member_logits = torch.randn(4, 1, 5)
    members = [Categorical(logits=logits[0]) for logits in member_logits]
    divergences = torch.tensor([[kl_divergence(p, q) for q in members] for p in members])

    torch.testing.assert_close(compute_disagreement(member_logits)[0], divergences.norm())


def test_compute_detector_roc_treats_adversarial_examples_as_positive():
    assert compute_detector_roc(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]))["auc"] == 0.75
