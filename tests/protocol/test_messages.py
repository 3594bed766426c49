import json

import pytest
from flwr.app import ConfigRecord, RecordDict

from fl_crypt.protocol.messages import ProtocolError, RunContext, TrainRequest
from fl_crypt.system.error_codes import ErrorCode

RUN_CONTEXT_FIELDS = {"config": "{}", "run_id": "0" * 8, "attempt": "1" * 8, "secure": False}


def test_json_record_round_trips():
    request = TrainRequest(stage="vit", round_number=3)

    assert TrainRequest.from_records(RecordDict(request.to_records())) == request


def test_find_in_returns_none_without_record():
    assert TrainRequest.find_in(RecordDict()) is None


@pytest.mark.parametrize(
    ("record_name", "extra_fields"), [("RunContext", {"protocol_version": 999}), ("Job", {})]
)
def test_run_context_rejects_other_protocol_version(record_name, extra_fields):
    record = ConfigRecord({"json": json.dumps(RUN_CONTEXT_FIELDS | extra_fields)})

    with pytest.raises(ProtocolError, match="version") as raised:
        RunContext.from_records(RecordDict({record_name: record}))

    assert raised.value.code == ErrorCode.INVALID_REQUEST
