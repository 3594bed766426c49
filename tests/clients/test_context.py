"""The error codes with which a client rejects a run's first message."""

import pytest
from flwr.app import Message, RecordDict

from clients.app import app
from fl_crypt.config import schema
from fl_crypt.jobs.compose import compose_config
from fl_crypt.protocol.messages import RunContext
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.system.error_codes import ErrorCode


@pytest.mark.parametrize(
    ("overrides", "node_config", "expected_code"),
    [
        (["client._target_=plugins.NoOpMode"], {}, ErrorCode.CLASS_NOT_ALLOWED),
        (["+model.options.file=/weights"], {}, ErrorCode.LOCATION_NOT_ALLOWED),
        (["+model.options.cache_dir=weights"], {}, ErrorCode.MODEL_OPTION_NOT_ALLOWED),
        (["data.path=/images"], {}, ErrorCode.DATA_PATH_NOT_ALLOWED),
        ([], {"require-secure": True}, ErrorCode.SECURE_AGGREGATION_REQUIRED),
        ([], {"max-epsilon": 3}, ErrorCode.DP_REQUIRED),
        ([], {"max-epsilon": "3"}, ErrorCode.INVALID_NODE_CONFIG),
        ([], {"partition-id": 99}, ErrorCode.INVALID_NODE_CONFIG),
        ([], {"data-path": "/no/such/directory"}, ErrorCode.DATA_NOT_FOUND),
        (["data.train_size=999999"], {}, ErrorCode.DATA_SETTINGS_MISMATCH),
    ],
)
def test_context_failure_replies_with_only_error_code(overrides, node_config, expected_code):
    def site_app(request, context):
        context.node_config |= {"trust-jobs": False, **node_config}
        return app(request, context)

    config_json = schema.config_to_json(compose_config(["model.image_size=8", *overrides]))
    run_context = RunContext(config=config_json, run_id="0" * 8, attempt="1" * 8, secure=False)
    grid = InProcessGrid(site_app, 1)
    request = Message(RecordDict(run_context.to_records()), grid.get_node_ids()[0], "query.hello")

    (reply,) = grid.send_and_receive([request])

    assert (reply.error.code, reply.error.reason) == (expected_code, expected_code.name)
