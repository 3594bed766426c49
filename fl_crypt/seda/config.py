"""The config of SEDA's stages. The defaults are in conf/client/seda.yaml."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from fl_crypt.config.schema import STRICT_CONFIG, Epochs, Fraction, Positive, Rounds, ScheduleKind

# The names of the stages, and of their models.
ENSEMBLE = "ensemble"
STUDENT = "student"

HeadKind = Literal["cnn", "mlp", "resnet_ft", "resnet_tl", "resnet_ft_cnn", "resnet_tl_cnn"]
Vote = Literal["majority", "average", "weighted", "random"]


@dataclass(frozen=True, config=STRICT_CONFIG, kw_only=True)
class StageConfig:
    """The training hyperparameters of a stage."""

    rounds: Rounds
    epochs: Epochs
    lr: Positive
    batch_size: PositiveInt
    schedule: ScheduleKind = "constant"


@dataclass(frozen=True, config=STRICT_CONFIG)
class EnsembleConfig(StageConfig):
    """The ensemble's heads, and how they vote with the ViT.

    Attributes:
        head: The architecture of each head.
        m: The number of heads, one for each of the ViT's first blocks.
        vote: How the members' predictions are combined.
        subset: The number of heads that are drawn for each image with `vote="random"`.
        vit_weight: The weight of the ViT's vote, relative to a head's.
    """

    head: HeadKind
    m: PositiveInt
    vote: Vote
    subset: PositiveInt
    vit_weight: Positive = 1.0


@dataclass(frozen=True, config=STRICT_CONFIG)
class StudentConfig(StageConfig):
    """The distilled CNN and its teacher.

    Attributes:
        architecture: `patch` for `PatchStudent`, or `paper` for `PaperStudent`.
        width: The number of channels of `PatchStudent`'s stem.
        teacher: The model that provides the soft labels.
        temperature: The softmax temperature of distillation.
        self_attack_steps: The PGD steps of an attack on the student itself. With 0, the
            adversarial examples are generated on the ViT.
        augment: Whether the training images are shifted and flipped at random.
        mirror: Whether augmentation flips horizontally. None decides by the data set.
    """

    architecture: Literal["patch", "paper"]
    width: Annotated[int, Field(gt=0, le=1024)]
    teacher: Literal["ensemble", "vit"]
    temperature: Positive
    self_attack_steps: NonNegativeInt
    augment: bool
    mirror: bool | None = True  # the value for a stored config that lacks the key


@dataclass(frozen=True, config=STRICT_CONFIG)
class AdversarialConfig:
    """The adversarial training of the heads and the student.

    Attributes:
        enabled: Whether to train on adversarial examples as well as on clean ones.
        epsilon: The L-infinity bound of the perturbation, for pixels in [0, 1].
        steps: The number of PGD steps. 1 means FGSM.
        clean_weight: The weight of the clean loss (the paper's lambda). The adversarial loss
            has the weight `1 - clean_weight`.
    """

    enabled: bool
    epsilon: Fraction
    steps: PositiveInt
    clean_weight: Annotated[float, Field(ge=0, le=1)]
