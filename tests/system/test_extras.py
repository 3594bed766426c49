import shlex
import shutil
import sys
import tomllib

import pytest
from helpers import REPOSITORY_ROOT, snapshot_files
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.pixels import get_decoder

import fl_crypt
from fl_crypt.data.images.decode import read_image
from fl_crypt.data.images.discovery import find_images
from fl_crypt.jobs.sweep import run_sweep
from fl_crypt.runtimes.deployment import services
from fl_crypt.system import extras
from fl_crypt.system.errors import InputError


@pytest.fixture
def without_extras(monkeypatch):
    for modules in extras.EXTRAS.values():
        for module in modules:
            monkeypatch.setitem(sys.modules, module, None)


def test_extras_match_pyproject():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    del declared["dev"]
    assert declared.pop("all") == [f"fl-crypt[{','.join(declared)}]"]
    assert declared == {
        name: [*requirements.values()] for name, requirements in extras.EXTRAS.items()
    }
    for name in declared:
        extras.require_extra(name, "the tests")  # fails if a module name is misspelt


@pytest.mark.parametrize(
    ("extra", "use_feature"),
    [
        ("audit", lambda runner: fl_crypt.audit(runner.directory)),
        ("blind", lambda runner: runner.run("client=blind")),
        (
            "joblib",
            lambda runner: run_sweep(runner.build_overrides("seed=0,1", "hydra/launcher=joblib")),
        ),
        ("simulation", lambda runner: runner.run("runtime=simulation")),
        (
            "simulation",
            lambda runner: services.run_server(runner.directory, "localhost:9092", None),
        ),
    ],
)
def test_missing_extra_error_gives_install_command(runner, without_extras, extra, use_feature):
    with pytest.raises(InputError, match=f"needs fl-crypt's `{extra}` extra") as raised:
        use_feature(runner)
    command = shlex.split(str(raised.value).partition("; run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *extras.EXTRAS[extra].values()]
    assert not any(path.suffix == ".safetensors" for path in snapshot_files(runner.directory))


@pytest.mark.slow
def test_run_and_report_need_no_extra(runner):
    hidden_modules = [module for modules in extras.EXTRAS.values() for module in modules]
    program = (
        f"import sys; sys.modules |= dict.fromkeys({hidden_modules}); import fl_crypt.__main__"
    )
    overrides = runner.build_overrides("report=true")
    exit_code, output = runner.run_command(
        "-c", program, "run", *overrides, command=[sys.executable]
    )
    assert exit_code == 0, output
    assert (runner.last_directory / "report.html").exists()


def test_dicom_needs_gdcm_only_for_rare_compressions(tmp_path, without_extras):
    for name in ("MR_small.dcm", "MR_small_RLE.dcm", "MR_small_jp2klossless.dcm"):
        shutil.copy(get_testdata_file(name), tmp_path)
    assert len({read_image(path, path).tobytes() for path in find_images(tmp_path)}) == 1
    jpeg_ls_path = shutil.copy(get_testdata_file("MR_small_jpeg_ls_lossless.dcm"), tmp_path)
    for use_feature in (
        lambda: find_images(tmp_path),
        lambda: read_image(jpeg_ls_path, jpeg_ls_path),
    ):
        with pytest.raises(InputError, match=r"jpeg_ls_lossless\.dcm needs fl-crypt's `gdcm`"):
            use_feature()


def test_dicom_error_names_gdcm_if_pillow_cannot_decode_jpeg_2000(without_extras, monkeypatch):
    monkeypatch.delitem(get_decoder(uid.JPEG2000Lossless)._available, "gdcm")
    path = get_testdata_file("GDCMJ2K_TextGBR.dcm", download=False)
    with pytest.raises(InputError, match="which Pillow cannot decode, needs fl-crypt's `gdcm`"):
        read_image(path, path)
