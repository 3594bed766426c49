"""The real `fl-crypt` command with every run reduced in size, for the tests of the guides."""

import os
import sys

from fl_crypt.cli.main import main

SMALL_RUN_OVERRIDES = [
    "model.image_size=8",
    "data.train_size=24",
    "data.test_size=4",
    "federation.rounds=1",
    "train.threads=1",
    "train.precision=fp32",
    "device=cpu",
]
RANDOM_VIT_OVERRIDES = [
    "model.pretrained=false",
    "+model.options={depth:3,embed_dim:24,patch_size:4}",
]
SMALL_ATTACK_FLAGS = ["--examples=4", "--pgd-steps=2", "--apgd-steps=2", "--square-queries=2"]


def build_run_overrides(command_line):
    """Return the overrides that shrink the run that `command_line` starts."""
    overrides = list(SMALL_RUN_OVERRIDES)
    if "model.name=" not in command_line:
        overrides += RANDOM_VIT_OVERRIDES
    if "cifar10" in command_line:
        overrides.append(f"data.path={os.environ['LOCAL_CIFAR']}")
    if "client=seda" in command_line:
        overrides.append("hooks.robustness.budget.pgd_steps=1")
        if "student=null" not in command_line:
            overrides.append("client.student.rounds=1")
    return overrides


# Of two overrides of one key, Hydra uses the last.
if sys.argv[1] == "run":
    sys.argv += build_run_overrides(" ".join(sys.argv))
elif sys.argv[1] == "data":
    sys.argv += ["model.image_size=16"]
elif sys.argv[1] == "robustness":
    sys.argv += SMALL_ATTACK_FLAGS
main()
