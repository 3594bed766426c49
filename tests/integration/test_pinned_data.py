"""A run reads the data that it started with, even if the files change afterwards."""

import shutil

import numpy as np
import pytest
from faulty_modes import modify_data_files
from helpers import TinyRunner, write_class_directories
from PIL import Image
from sites import ALL_IMAGES_OVERRIDES, run_sites
from tampering import is_train_request

import fl_crypt
from fl_crypt.data import cache
from fl_crypt.protocol.messages import RunContext
from fl_crypt.system.errors import InputError

CLASS_COUNTS = {"a": 20, "b": 20}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FL_CRYPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data_path(tmp_path):
    return write_class_directories(tmp_path / "data", CLASS_COUNTS)


@pytest.fixture
def high_bit_depth_paths(tmp_path):
    """Two sites' directories, of 10-bit and 12-bit images. The first site has to rescale."""
    site_paths = []
    for max_value in (1023, 4095):
        rng = np.random.default_rng(max_value)
        site_path = tmp_path / str(max_value)
        for class_name in CLASS_COUNTS:
            (site_path / class_name).mkdir(parents=True)
            for index in range(10):
                pixels = rng.integers(max_value + 1, size=(8, 8), dtype=np.uint16)
                Image.fromarray(pixels).save(site_path / class_name / f"{index}.png")
        site_paths.append(site_path)
    return site_paths


@pytest.fixture(scope="module")
def expected_summary(tmp_path_factory):
    """The summary of a run of one site whose files, equal to those of `data_path`, never change."""
    directory = tmp_path_factory.mktemp("reference")
    path = write_class_directories(directory / "data", CLASS_COUNTS)
    return summarize_results(run_sites(TinyRunner(directory), [path]))


def summarize_results(results):
    metrics = [(entry["accuracy"], entry["loss"]) for entry in results["rounds"]]
    return results["model_sha256"], metrics, results["confusion"], results["faults"]


def create_round_callback(runner, round_number, action):
    """Return a `before_request` callback that calls `action` once, as that round starts."""
    is_pending = True

    def before_request(client_id, request):
        nonlocal is_pending
        if not (is_pending and is_train_request(request)):
            return
        if len(runner.read_results()["rounds"]) == round_number - 1:
            is_pending = False
            action()

    return before_request


def raise_interrupt(*_args, **_kwargs):
    raise KeyboardInterrupt


def run_until_round_2(runner, data_path):
    callback = create_round_callback(runner, 2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_sites(runner, [data_path], before_request=callback)


@pytest.mark.parametrize("action", [modify_data_files, pytest.param(shutil.rmtree, marks=slow)])
def test_site_scans_once_and_ignores_file_changes(
    runner, monkeypatch, data_path, expected_summary, action
):
    scanned_paths = []
    hash_file_metadata = cache._hash_file_metadata

    def record_scan(path):
        scanned_paths.append(path)
        return hash_file_metadata(path)

    monkeypatch.setattr(cache, "_hash_file_metadata", record_scan)
    callback = create_round_callback(runner, 2, lambda: action(data_path))

    results = run_sites(runner, [data_path], before_request=callback)

    assert summarize_results(results) == expected_summary
    assert scanned_paths == [data_path]


@pytest.mark.parametrize(
    "runtime_overrides",
    [
        pytest.param([], id="inprocess"),
        pytest.param(["runtime.workers=2"], id="process pool", marks=slow),
        pytest.param(["runtime=multiprocess"], id="multiprocess", marks=slow),
        pytest.param(["runtime=simulation"], id="simulation", marks=slow),
    ],
)
def test_local_run_ignores_file_changes(runner, data_path, runtime_overrides):
    overrides = [
        *ALL_IMAGES_OVERRIDES,
        f"data.path={data_path}",
        "train.head_start=false",
        "strategy=pooled",
    ]
    expected = runner.run(*overrides)

    actual = runner.run(
        *overrides, "client._target_=faulty_modes.DataChangingMode", *runtime_overrides
    )

    assert (data_path / "a/!0.png").exists()
    assert summarize_results(actual) == summarize_results(expected)


@slow
def test_site_ignores_file_changes_after_rescaling(runner, cache_directory, high_bit_depth_paths):
    expected = run_sites(runner, high_bit_depth_paths)
    shutil.rmtree(cache_directory)
    callback = create_round_callback(runner, 1, lambda: modify_data_files(high_bit_depth_paths[0]))

    actual = run_sites(runner, high_bit_depth_paths, before_request=callback)

    assert actual["pixel_range"] == [0, 4095]
    assert summarize_results(actual) == summarize_results(expected)


def test_site_rejects_file_changes_before_rescaling(runner, high_bit_depth_paths):
    def before_request(client_id, request):
        if RunContext.from_records(request.content).task:
            modify_data_files(high_bit_depth_paths[0])

    with pytest.raises(InputError, match="changed before they were rescaled"):
        run_sites(runner, high_bit_depth_paths, before_request=before_request)


@pytest.mark.parametrize("deleted_name", ["data", pytest.param("pins", marks=slow)])
def test_site_rejects_deleted_cache_and_resumes(
    runner, cache_directory, data_path, expected_summary, deleted_name
):
    callback = create_round_callback(
        runner, 2, lambda: shutil.rmtree(cache_directory / deleted_name)
    )
    with pytest.raises(InputError, match="not in its cache directory"):
        run_sites(runner, [data_path], before_request=callback)

    results = run_sites(runner, [data_path], resume=True)

    assert summarize_results(results) == expected_summary


def test_site_resumes_with_pinned_data(runner, data_path, expected_summary):
    run_until_round_2(runner, data_path)
    modify_data_files(data_path)

    results = run_sites(runner, [data_path], resume=True)

    assert summarize_results(results) == expected_summary


@slow
def test_resume_without_cache_rejects_changed_data_until_restored(
    runner, cache_directory, data_path, expected_summary
):
    run_until_round_2(runner, data_path)
    shutil.rmtree(cache_directory / "data")
    modify_data_files(data_path)
    with pytest.raises(InputError, match="not the data that the run began with"):
        run_sites(runner, [data_path], resume=True)

    shutil.rmtree(data_path)
    write_class_directories(data_path, CLASS_COUNTS)
    results = run_sites(runner, [data_path], resume=True)

    assert summarize_results(results) == expected_summary


@slow
def test_local_run_resumes_with_pinned_data(runner, monkeypatch, data_path):
    overrides = [*ALL_IMAGES_OVERRIDES, f"data.path={data_path}"]
    after_2_rounds = runner.run(*overrides)
    after_3_rounds = runner.run(*overrides, "federation.rounds=3")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("strategies.server.run.save_model", raise_interrupt)
        runner.run(*overrides)
    shutil.rmtree(data_path)

    resumed = fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])

    assert resumed["model_sha256"] != after_2_rounds["model_sha256"]
    assert resumed["model_sha256"] == after_3_rounds["model_sha256"]
