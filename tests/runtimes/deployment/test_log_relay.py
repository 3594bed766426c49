import logging

import pytest

from fl_crypt.runtimes.deployment.log_relay import EventReceiver, run_with_log_relay
from fl_crypt.system.errors import InputError, RunError
from fl_crypt.system.logs import logger

RESULTS = {"status": "finished"}


def test_receiver_replays_each_event_once(capsys, caplog):
    def run_server():
        logger.warning("a warning")
        return RESULTS

    run_with_log_relay(run_server)
    *log_lines, results_line = capsys.readouterr().out.splitlines(keepends=True)
    caplog.clear()
    receiver = EventReceiver()

    for line in [*log_lines, "unrelated output\n", *log_lines, results_line[:-3]]:
        assert receiver.process_line(line) is None

    assert receiver.process_line(results_line) == RESULTS
    assert caplog.record_tuples == [(logger.name, logging.WARNING, "a warning")]


@pytest.mark.parametrize(
    ("server_error", "expected_error"), [(InputError, InputError), (LookupError, RunError)]
)
def test_receiver_raises_server_error(capsys, server_error, expected_error):
    def run_server():
        raise server_error("the cause")

    with pytest.raises(server_error):
        run_with_log_relay(run_server)
    error_line = capsys.readouterr().out.splitlines(keepends=True)[-1]

    with pytest.raises(expected_error, match="the cause"):
        EventReceiver().process_line(error_line)
