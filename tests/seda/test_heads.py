import pytest
import timm
import torch

from fl_crypt.seda.heads import EnsembleHeads


@pytest.mark.parametrize(
    ("kind", "expected_millions", "tolerance"),
    [
        ("cnn", 1.03, 0.005),
        ("mlp", 625.2, 0.05),
        ("resnet_ft", 13.5, 0.1),
        ("resnet_tl", 2.4, 0.05),
        ("resnet_ft_cnn", 14.2, 0.05),
        ("resnet_tl_cnn", 3.09, 0.02),
    ],
)
def test_head_has_the_trainable_parameter_count_of_the_paper(kind, expected_millions, tolerance):
    with torch.device("meta"):
        vit = timm.create_model("vit_base_patch16_224", num_classes=2)
        heads = EnsembleHeads(vit, kind, head_count=1, pretrained=False)
        heads([torch.empty(2, 196, 768)])  # the forward pass freezes a `_tl` body

    count = sum(parameter.numel() for parameter in heads.parameters() if parameter.requires_grad)
    assert count / 1e6 == pytest.approx(expected_millions, abs=tolerance)
