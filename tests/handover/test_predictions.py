import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.handover.predictions import (
    Prediction,
    open_csv_writer,
    read_predictions,
    write_predictions,
)


def encode_predictions(predictions):
    buffer = io.BytesIO()
    write_predictions(buffer, predictions)
    return buffer.getvalue()


def get_label_cell(label):
    text = encode_predictions([Prediction("a.png", label, 0.5)]).decode()
    return next(csv.DictReader(io.StringIO(text, newline="")))["label"]


@pytest.mark.parametrize("label", ["-1", "+1", "-0.5", "-.5", "-1e-3", "-01", "'cat"])
def test_write_predictions_keeps_numbers_unchanged(label):
    assert get_label_cell(label) == label


@pytest.mark.parametrize("label", ["=1", "-1+1", "-A1", "+cmd|x", "@SUM(1)", "-1\n=2", "\t1", "-"])
def test_write_predictions_escapes_formulas(label):
    assert get_label_cell(label) == f"'{label}"


def test_write_predictions_keeps_bytes_of_non_utf8_file_name():
    file_name = b"caf\xe9.png".decode(errors="surrogateescape")

    content = encode_predictions([Prediction(file_name, "cat", 0.5), Prediction("b", "dog", None)])

    assert content == b"image,label,probability\r\ncaf\xe9.png,cat,0.5\r\nb,dog,\r\n"


def test_open_csv_writer_leaves_no_file_after_error(tmp_path):
    with pytest.raises(ArithmeticError), open_csv_writer(tmp_path / "classes.csv") as writer:
        writer.write_row({"image": "a.png"})
        raise ArithmeticError

    assert not list(tmp_path.iterdir())


@given(text=st.text("'=+-@\t\n1.a,", max_size=4))
def test_read_predictions_restores_written_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "predictions.csv"
    expected = [Prediction(text, label, 0.5) for label in (text, "-1", "=cat", "'=cat", "'-1")]
    path.write_bytes(encode_predictions(expected))

    assert read_predictions(path) == expected


def test_read_predictions_restores_escaped_numbers(tmp_path):
    (tmp_path / "stored.csv").write_text("image,label,probability\na-0,'-1,0.5\n")

    assert read_predictions(tmp_path / "stored.csv") == [Prediction("a-0", "-1", 0.5)]
