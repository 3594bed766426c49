import logging

import pytest
from helpers import REPOSITORY_ROOT

from fl_crypt.system.logs import logger, open_run_log


@pytest.mark.parametrize(
    ("source_file", "is_shareable"),
    [
        ("fl_crypt/data/readers/label_table.py", False),
        ("fl_crypt/data/images/decode.py", False),
        ("clients/app.py", False),
        ("strategies/app.py", True),
    ],
)
def test_run_log_omits_records_of_modules_that_read_client_files(
    tmp_path, source_file, is_shareable
):
    source_path = REPOSITORY_ROOT / source_file
    assert source_path.is_file()
    record = logger.makeRecord(logger.name, logging.WARNING, str(source_path), 1, "text", (), None)
    warnings = []

    with open_run_log(tmp_path / "run.log", warnings):
        logger.handle(record)

    assert warnings == (["text"] if is_shareable else [])
    assert ("text" in (tmp_path / "run.log").read_text()) == is_shareable
