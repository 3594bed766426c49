import pytest
from high_bit_depth_datasets import write_16_bit_dataset
from image_files import build_data_config

from fl_crypt.config.schema import config_to_json
from fl_crypt.data.node import load_node_data
from fl_crypt.protocol.messages import RunContext, get_task
from fl_crypt.system.errors import InputError


@pytest.fixture
def load_site_data(tmp_path):
    """Return a function that loads a site's 10-bit images, given the sites' common range."""
    config = build_data_config(write_16_bit_dataset(tmp_path, [1023] * 4))
    run_context = RunContext(
        config=config_to_json(config), attempt="1" * 8, run_id="0" * 8, secure=False
    )
    node_config = {"partition-id": 0, "data-path": str(tmp_path)}

    def load_data(common_range=None):
        dataset = load_node_data(run_context, node_config)
        if common_range is None:
            return dataset
        task = get_task(dataset).model_copy(update={"pixel_range": common_range})
        return load_node_data(run_context.model_copy(update={"task": task}), node_config)

    return load_data


def test_load_node_data_uses_site_range_without_task(load_site_data):
    dataset = load_site_data()

    assert dataset.pixel_range == (0, 1023)
    assert dataset.train.store.max() == 255


def test_load_node_data_rescales_to_common_range(load_site_data):
    dataset = load_site_data((0.0, 4095.0))

    assert dataset.pixel_range == (0, 4095)
    assert dataset.train.store.max() == 64
    assert dataset.train.rows.tolist() == load_site_data().train.rows.tolist()


def test_load_node_data_rejects_much_wider_common_range(load_site_data):
    with pytest.raises(InputError, match="nearly black"):
        load_site_data((0.0, 65535.0))
