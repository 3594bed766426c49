import pytest

from fl_crypt.jobs.compose import compose_config
from fl_crypt.system.errors import InputError

HEADER = "# @package _global_\n"


def write_experiment(config_directory, text, name="custom.yaml", encoding="utf-8"):
    (config_directory / "experiment").mkdir()
    (config_directory / "experiment" / name).write_text(text, encoding)


def test_user_directory_adds_experiment_with_crlf(tmp_path):
    write_experiment(tmp_path, "# @package _global_\r\nfederation:\r\n  rounds: 7\r\n")
    assert compose_config(["experiment=custom"], tmp_path).federation.rounds == 7


@pytest.mark.parametrize(
    ("name", "preamble", "encoding"),
    [
        ("custom.yml", "", "utf-8"),
        ("custom.yaml", "", "utf-8-sig"),
        ("custom.yaml", "", "utf-16"),
        ("custom.yaml", "---\n# Zoë's study\n", "cp1252"),
    ],
)
def test_user_file_is_read_as_editors_save_it(tmp_path, name, preamble, encoding):
    text = f"{preamble}{HEADER}label: modèle\nstrategy: fedprox\n"
    write_experiment(tmp_path, text, name, encoding)

    config = compose_config(["experiment=custom"], tmp_path)
    overridden = compose_config(["experiment=custom", "strategy=fedavg"], tmp_path)

    assert config == compose_config(["label='modèle'", "strategy=fedprox"], tmp_path)
    assert overridden.strategy == compose_config([]).strategy


@pytest.mark.parametrize(
    "value",
    ["[" * 3000 + "]" * 3000, "{a: " * 3000, "${a:" * 3000],
    ids=["list", "mapping", "interpolation"],
)
def test_deep_nesting_is_rejected(tmp_path, value):
    write_experiment(tmp_path, f"{HEADER}label: {value.replace('$', 'x$')}")
    for override in (f"label={value}", "experiment=custom", "+" + "a." * 3000 + "b=1"):
        with pytest.raises(InputError, match="more than 32 levels"):
            compose_config([override], tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("5", "must hold `key: value`"), ("a: &a [*a]", "limit of 10,000"), ("a: [", "is not YAML")],
)
def test_invalid_user_file_is_named(tmp_path, text, message):
    write_experiment(tmp_path, HEADER + text)
    with pytest.raises(InputError, match=rf"custom\.yaml .*{message}"):
        compose_config(["experiment=custom"], tmp_path)


@pytest.mark.parametrize("text", ["seed: 1", "defaults: [override /data: cifar10]"])
def test_experiment_without_package_header_is_rejected(tmp_path, text):
    write_experiment(tmp_path, text)
    with pytest.raises(InputError, match="as its first line"):
        compose_config(["experiment=custom"], tmp_path)
