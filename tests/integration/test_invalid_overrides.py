"""A run rejects invalid settings with a one-line message, before it leaves or changes any file."""

import pytest
from helpers import build_tiny_overrides, snapshot_files

import fl_crypt
from fl_crypt.system.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("federation.round=2", "unknown config key federation.round"),
        ("+train.rate=2", "unknown config key train.rate"),
        ("+strategy.beta=2", "unknown config key strategy.beta"),
        ("+partition.alpha=2", "unknown config key partition.alpha"),
        ("train.lr=fast", "train.lr='fast'"),
        ("train.lr=nan", "train.lr"),
        ("train.batch_size=true", "train.batch_size"),
        ("federation.clients=2.5", "federation.clients=2.5"),
        ("encryption.control_size=many", "encryption.control_size='many'"),
        ("partition=dirichlet partition.alpha=0", "partition: .*Alpha values"),
        ("data=mnist", "no config data/mnist; choose from .*cifar10"),
        ("seed=1,2", "seed=1,2"),
        ("federation.rounds=0", "federation.rounds=0"),
        ("federation.clients=97", "more than the 96 training images"),
        ("data.test_size=361", "more than the 360 images"),
        ("data=cifar10 data.path=nowhere", "nowhere does not exist"),
        ("data.path=.", "data=digits reads no data.path"),
        ("model.image_size=10", "patch size 4x4 does not divide the image size 10x10"),
        ("model.name=vit_nonsense", "vit_nonsense"),
        ("model.name=vit_relpos_small_patch16_224", "vit_relpos_small_patch16_224 cannot be encr"),
        ("device=cuda:99", "not available"),
        ("client._target_=no.such.Class", "cannot import no.such.Class"),
        ("runtime=remote", "runtime.address"),
        ("runtime=simulation runtime.cpus_per_client=4096", "requests 4096 CPUs"),
        ("hydra.run.dir=x", "set output_dir"),
        ("federation.rounds=1000000000", "less than or equal to 10000"),
        ("train.epochs=1000000000", "less than or equal to 10000"),
    ],
)
def test_run_rejects_invalid_override(runner, overrides, message):
    with pytest.raises(InputError, match=message) as raised:
        runner.run(*overrides.split())
    assert "\n" not in str(raised.value)
    assert not runner.last_directory.exists()


def test_run_rejects_output_dir_of_another_run(runner):
    runner.run()
    initial_files = snapshot_files(runner.last_directory)

    with pytest.raises(InputError, match="already holds a run"):
        fl_crypt.run(build_tiny_overrides(f"output_dir={runner.last_directory}"))

    assert snapshot_files(runner.last_directory) == initial_files


def test_run_rejects_keystore_inside_output_dir(tmp_path):
    with pytest.raises(InputError, match="keystore must be outside"):
        fl_crypt.run(build_tiny_overrides(f"output_dir={tmp_path}", f"keystore={tmp_path}/keys"))
