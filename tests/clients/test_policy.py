import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY_ROOT

from clients.policy import SiteRequirements, apply_site_policy, parse_site_requirements
from fl_crypt.config import schema
from fl_crypt.jobs.compose import compose_config
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError

# The node config of a site without an allow list. A simulated node gets the same keys.
DEFAULT_NODE = {"partition-id": 0, "num-partitions": 2}
CUSTOM_MODE = {"client._target_": "parts.Pruning"}
# The config group choices that compose without further overrides or data.
BUILT_IN_CHOICES = [
    f"{path.parent.name}={path.stem}"
    for path in sorted(REPOSITORY_ROOT.glob("conf/*/*.yaml"))
    if "???" not in path.read_text() and "site_count" not in path.read_text()
]


@pytest.fixture(scope="module")
def build_config():
    """Return a function that sets dotted keys in the default config, as a server could."""
    default_config = compose_config([])

    def build(values_by_key):
        values = schema.config_to_dict(default_config)
        for key, value in values_by_key.items():
            *parent_names, leaf_name = key.split(".")
            parent = values
            for name in parent_names:
                parent = parent.setdefault(name, {})
            parent[leaf_name] = value
        return schema.config_from_dict(values)

    return build


@pytest.mark.parametrize("choice", BUILT_IN_CHOICES)
def test_policy_accepts_built_in_config(choice):
    config = compose_config([choice, "model.image_size=32"])
    expected = replace(config, keystore=str(environment.get_default_keystore()))

    assert apply_site_policy(config, DEFAULT_NODE) == expected


@pytest.mark.parametrize(
    "values_by_key",
    [
        {"strategy._target_": "flwr.serverapp.strategy.Bulyan"},
        {"partition._target_": "flwr_datasets.partitioner.SizePartitioner"},
        {"label": "a/b: c", "device": "cuda:1", "model.options.global_pool": "avg"},
    ],
)
def test_policy_accepts_library_classes_and_free_text(build_config, values_by_key):
    config = build_config(values_by_key | {"keystore": "/keys"})

    assert apply_site_policy(config, DEFAULT_NODE | {"keystore": "/keys"}) == config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("client._target_", "parts.Pruning"),
        ("client._target_", "clients.plain.PlainClient.train"),
        ("client._target_", "fl_crypt.runtimes.remote.Remote"),  # built in, but in another group
        ("client._target_", "flwr.serverapp.strategy.FedAvg"),
        ("client._target_", "cnn"),
        ("client.parts", [{"inner": {"_target_": "parts.Pruning"}}]),
        ("strategy._target_", "parts.Smoothed"),
        ("strategy._target_", "flwr.serverapp.strategy.fedavg.log"),
        ("strategy._target_", "flwr.serverapp.strategy.FedAvg.start"),
        ("partition._target_", "flwr_datasets.FederatedDataset"),
        ("data.source._target_", "parts.Source"),
        ("data.source.repository", "/srv/other"),
        ("data.source.repository", "someone/images"),
        ("data.source.repository", "directory"),
        ("data.path", "/srv/other"),
        ("data.path", "other"),
        ("model.name", "local-dir:/srv/other"),
        ("model.name", "LOCAL-DIR:other"),
        ("model.name", "hf-hub:someone/model"),
        ("model.options.checkpoint_path", "weights"),
        ("model.options.pretrained_cfg", {"file": "weights"}),
        ("model.options.cache_dir", "directory"),
        ("model.options.anything", "~"),
    ],
)
def test_policy_rejects_custom_classes_and_paths_without_trust(build_config, key, value):
    config = build_config({key: value})

    with pytest.raises(InputError, match=f"this site does not .*{key}"):
        apply_site_policy(config, DEFAULT_NODE)
    assert apply_site_policy(config, DEFAULT_NODE | {"trust-jobs": True}) == config


def test_policy_is_enforced_when_ray_is_initialized(build_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True))

    with pytest.raises(InputError, match="this site does not accept client"):
        apply_site_policy(build_config(CUSTOM_MODE), DEFAULT_NODE)


def test_policy_trusts_server_only_inside_simulation_actor(build_config):
    ray_actor = pytest.importorskip("flwr.simulation.ray_transport.ray_actor")
    config = build_config(CUSTOM_MODE)

    def client_app(message, context):
        return apply_site_policy(config, DEFAULT_NODE)

    _, actual, _ = ray_actor.VirtualClientEngineActor().run(lambda: client_app, None, "0", None)

    assert actual == config
    with pytest.raises(InputError, match="this site does not accept client"):
        client_app(None, None)


def test_policy_discards_server_directories(build_config):
    config = build_config(
        {"code_dirs": ["/from-server"], "keystore": "/from-server", "output_dir": "/from-server"}
    )

    assert "/from-server" not in schema.config_to_json(apply_site_policy(config, DEFAULT_NODE))


def test_policy_substitutes_site_paths(build_config):
    config = build_config(
        {
            "data.path": "/from-server",
            "data.source.repository": "/from-server",
            "model.name": "local-dir:/from-server",
            "code_dirs": ["/from-server"],
            "keystore": "/from-server",
        }
    )
    site_paths = {"data-path": "/d", "keystore": "/k", "model-path": "/m", "code-dir": "/c"}

    actual = apply_site_policy(config, DEFAULT_NODE | site_paths)

    assert "/from-server" not in schema.config_to_json(actual)
    assert (actual.data.path, actual.keystore) == ("/d", "/k")
    assert (actual.model.name, actual.code_dirs) == ("local-dir:/m", ["/c"])


def test_policy_accepts_allow_list_entries_and_their_options(build_config):
    node_config = DEFAULT_NODE | {"allow": "parts.Pruning, hf-hub:me/model"}
    config = build_config(CUSTOM_MODE | {"client.file": "/masks", "model.name": "hf-hub:me/model"})

    actual = apply_site_policy(config, node_config)

    assert (actual.client, actual.model) == (config.client, config.model)


@pytest.mark.parametrize(
    ("key", "value"), [("client.inner._target_", "parts.Other"), ("strategy.file", "/masks")]
)
def test_policy_rejects_values_beyond_allow_list(build_config, key, value):
    config = build_config(CUSTOM_MODE | {"client.file": "/masks", key: value})

    with pytest.raises(InputError, match=key):
        apply_site_policy(config, DEFAULT_NODE | {"allow": "parts.Pruning"})


def test_policy_removes_custom_targets_of_server_hooks(build_config):
    config = build_config({"hooks.custom": {"_target_": "parts.Sparsity", "size": 3}})

    assert apply_site_policy(config, DEFAULT_NODE).hooks == {"custom": {"size": 3}}


@pytest.mark.parametrize(
    ("node_config", "expected"),
    [
        (DEFAULT_NODE, SiteRequirements(secure_aggregation=False, max_epsilon=None)),
        (
            {"require-secure": True, "max-epsilon": 3},
            SiteRequirements(secure_aggregation=True, max_epsilon=3.0),
        ),
    ],
)
def test_parse_site_requirements_reads_node_config(node_config, expected):
    assert parse_site_requirements(node_config) == expected


@pytest.mark.parametrize(
    "node_config",
    [
        {"require-secure": "false"},
        {"require_secure": True},
        {"max_epsilon": 3},
        *({"max-epsilon": value} for value in (0, -1, "3", True, float("nan"), float("inf"))),
    ],
)
def test_parse_site_requirements_rejects_misspelt_keys_and_invalid_values(node_config):
    with pytest.raises(InputError, match="node config"):
        parse_site_requirements(node_config)


def test_policy_module_does_not_import_torch():
    program = "import sys, clients.policy; sys.exit('torch' in sys.modules)"

    assert subprocess.call([sys.executable, "-c", program], cwd=REPOSITORY_ROOT) == 0
