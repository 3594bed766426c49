"""Sites that read their own directories train like a simulation with `partition=site`."""

import pytest
from image_files import write_images

from clients.app import app
from fl_crypt.jobs.compose import compose_config
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.runtimes.inprocess import run_server_app

SITE_COUNTS = {"Oslo/a": 10, "Oslo/c": 20, "Bern/train/b": 5, "Bern/train/c": 6, "Bern/test/c": 4}
# One batch contains a whole shard, so the order of the images does not matter.
OVERRIDES = ["data=folder", "data.train_size=null", "data.test_size=null", "train.batch_size=32"]


def test_sites_with_different_classes_match_site_partition(runner):
    root = runner.directory / "sites"
    write_images(root, SITE_COUNTS)
    site_paths = sorted(root.iterdir())
    expected = runner.run(*OVERRIDES, f"data.path={root}", "partition=site")

    def site_app(request, context):
        context.node_config["data-path"] = str(site_paths[context.node_config["partition-id"]])
        return app(request, context)

    config = compose_config(runner.build_overrides(*OVERRIDES))
    actual = run_server_app(InProcessGrid(site_app, 2), config, directory_exists=False)

    assert [client["site"] for client in expected["clients"]] == ["Bern", "Oslo"]
    assert actual["classes"] == ["a", "b", "c"]
    assert [client["label_counts"] for client in actual["clients"]] == [[0, 5, 6], [8, 0, 16]]
    assert actual["rounds"][-1]["loss"] == pytest.approx(expected["rounds"][-1]["loss"], rel=1e-4)
