import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from helpers import build_tiny_overrides

from fl_crypt.jobs.compose import compose_config
from fl_crypt.protocol.arrays import Weights
from fl_crypt.runs.checkpoint import StageState, load_checkpoint, save_checkpoint
from fl_crypt.runs.snapshot import copy_strategy_state
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.errors import RunError


def save_and_load(directory, strategy_state):
    run = StoredRun.create(directory, compose_config(build_tiny_overrides()))
    weights = Weights(np.zeros(2, np.float32), np.zeros(0))
    save_checkpoint(run, {"vit": StageState(weights, strategy_state)})
    run.commit()
    return load_checkpoint(run)["vit"].strategy


def test_checkpoint_stores_copied_tensor_as_array(tmp_path):
    tensor = torch.arange(6.0).reshape(2, 3).T
    state = {"moments": [tensor], "record": ArrayRecord({"ones": Array(np.ones(2))})}
    copied_state = copy_strategy_state(state)
    tensor.zero_()
    state["record"].clear()

    loaded_state = save_and_load(tmp_path, copied_state)

    expected = np.arange(6, dtype=np.float32).reshape(2, 3).T
    np.testing.assert_array_equal(loaded_state["moments"][0], expected, strict=True)
    assert isinstance(loaded_state["record"], ArrayRecord)
    assert loaded_state["record"]["ones"].numpy().tolist() == [1, 1]


def test_checkpoint_rejects_bfloat16_tensor(tmp_path):
    with pytest.raises(RunError, match="bfloat16"):
        save_and_load(tmp_path, {"moment": torch.ones(2, dtype=torch.bfloat16)})
