"""The commands and the Python code in the guide to using a model, with smaller runs."""

import re
import shlex
import shutil
import signal
import sys

import pytest
from helpers import REPOSITORY_ROOT, build_tiny_overrides, write_class_directories
from PIL import Image

from fl_crypt.cli.main import main


def write_guide_datasets(root):
    for name in ("scans", "other-hospital", "study"):
        write_class_directories(root / name, {"normal": 30, "tuberculosis": 30})
    # Flipping one bit keeps these from being excluded as duplicates of training images.
    for path in (*root.glob("other-hospital/*/*.png"), *root.glob("study/*/*.png")):
        Image.open(path).point(lambda value: value ^ 1).save(path)
    shutil.copytree(root / "scans/normal", root / "new-scans")
    rows = [
        f"{path.parent.name}/{path.name},{path.parent.name}" for path in root.glob("study/*/*.png")
    ]
    (root / "study/labels.csv").write_text("\n".join(["image,finding", *rows]))


@pytest.mark.slow
def test_guide_commands_and_code_succeed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # keeps pytest's SIGTERM handler
    write_guide_datasets(tmp_path)
    guide = (REPOSITORY_ROOT / "docs/guides/using.md").read_text()

    for line in "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        if command == "run":
            overrides = ["data.train_size=null", "data.test_size=null"]
            if "model.name=first" in arguments:
                overrides.append("model.pretrained=true")
            arguments = build_tiny_overrides(*overrides, *arguments)
        monkeypatch.setattr(sys, "argv", [program, command, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code == 0, line
    (python_code,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    exec(python_code)

    stdout = capsys.readouterr().out
    assert "The ViT on the 6 test images of the run." in stdout
    assert "not sealed" in stdout
    for path in ("classes.csv", "final/report.html", "onnx-model/model.onnx", "model-again"):
        assert (tmp_path / path).exists()
    assert "first/private/model" in (tmp_path / "second/config.yaml").read_text()
