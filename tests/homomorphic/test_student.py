import pytest

from fl_crypt.homomorphic.student import HomomorphicStudent
from fl_crypt.system.errors import InputError


def test_student_rejects_too_many_classes():
    with pytest.raises(InputError, match="at most 512 classes, and the data has 513"):
        HomomorphicStudent([4, 4, 4], class_count=513)


@pytest.mark.parametrize("widths", ["[8,8]", "[8,8,8,8,8,8]", "[8,129,8]", "[8,8,513]", "[8,0,8]"])
def test_student_config_rejects_widths_that_do_not_fit(runner, widths):
    with pytest.raises(InputError, match="widths"):
        runner.run("client=blind", f"client.student.widths={widths}")
