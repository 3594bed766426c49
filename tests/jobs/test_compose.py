import hydra
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from fl_crypt.config.choices import list_config_groups
from fl_crypt.jobs.compose import compose_config, prepare_overrides
from fl_crypt.system.errors import InputError

CHOICES = [f"{group}={name}" for group, names in list_config_groups().items() for name in names]
REQUIRED_OVERRIDES = {
    "runtime=remote": ["runtime.address=host:1"],
    "partition=site": ["federation.clients=2"],
}


@pytest.mark.parametrize("choice", CHOICES)
def test_compose_config_accepts_every_built_in_choice(choice):
    assert compose_config([choice, *REQUIRED_OVERRIDES.get(choice, []), "seed=7"]).seed == 7


@pytest.mark.parametrize("dataset_name", ["cifar10", "cifar100"])
def test_paper_experiment_has_published_settings(dataset_name):
    config = compose_config([f"experiment=paper_{dataset_name}"])
    assert config.data.name == dataset_name
    assert config.model.name.startswith("vit_base_patch16_224")
    assert config.model.image_size is None
    assert (config.federation.clients, config.federation.rounds) == (10, 10)
    train = config.train
    assert (train.lr, train.momentum, train.batch_size, train.epochs) == (1e-3, 0.9, 8, 1)


@pytest.mark.parametrize("override", ["seed=0,1", "seed=range(3)", "strategy=fedavg,krum"])
def test_compose_config_suggests_multirun_for_several_values(override):
    with pytest.raises(InputError, match="`run -m`"):
        compose_config([override])


@pytest.mark.parametrize(
    "path",
    ["007", "données (new)/it's", "a b/[1]", "~/x", "North, 2021", "epoch=9", "'t Hof", "a\\"],
)
def test_compose_config_keeps_paths_literal(path):
    model_name = f"local-dir:{path}"
    config = compose_config([f"output_dir={path}", f"data.path={path}", f"model.name={model_name}"])
    assert config.output_dir == path
    assert config.data.path == path
    assert config.model.name == model_name


def test_prepare_overrides_keeps_comma_inside_existing_path(tmp_path):
    existing_path = tmp_path / "North, 2021"
    existing_path.mkdir()
    missing_path = tmp_path / "sud (é)"

    prepared = prepare_overrides([f"data.path={existing_path},{missing_path}"])

    (override,) = OverridesParser.create().parse_overrides(prepared)
    values = [value.text for value in override.sweep_iterator()]
    assert values == [str(existing_path), str(missing_path)]


def test_compose_config_restores_callers_hydra(tmp_path):
    (tmp_path / "caller.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose_config(["seed=3"]).seed == 3
        assert hydra.compose("caller").answer == 42
