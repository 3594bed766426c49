import pytest

from fl_crypt.config.choices import list_config_groups
from fl_crypt.config.components import locate_component
from fl_crypt.config.schema import config_from_dict, config_to_dict, flatten_config
from fl_crypt.jobs.compose import compose_config
from fl_crypt.system.errors import InputError


@pytest.mark.parametrize("runtime_name", list_config_groups()["runtime"])
def test_is_remote_agrees_with_runtime_declaration(runtime_name):
    config = compose_config([f"runtime={runtime_name}", "++runtime.address=host:1"])
    runtime_class = locate_component("runtime", config.runtime)
    assert config.is_remote is not runtime_class.on_this_machine


def test_config_from_dict_has_no_default_that_could_contradict_conf():
    values = config_to_dict(compose_config([]))
    del values["train"]["lora_rank"]
    with pytest.raises(InputError, match=r"train\.lora_rank is missing"):
        config_from_dict(values)


def test_flatten_config_joins_keys_and_keeps_lists():
    values = {"seed": 0, "data": {"source": {"classes": ["a"]}, "path": None}, "hooks": {}}
    assert flatten_config(values) == {"seed": 0, "data.source.classes": ["a"], "data.path": None}
