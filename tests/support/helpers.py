"""Runs on tiny random ViTs, their input data, and readers for their output."""

import base64
import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
import time
import unicodedata
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import psutil
import pytest
import timm
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from PIL import Image

import fl_crypt
from fl_crypt import encrypt_model
from fl_crypt.keys.keystore import Keystore
from fl_crypt.keys.sealed_model import open_model
from fl_crypt.keys.sealing import SealedFile
from fl_crypt.runs import checkpoint
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun

SUPPORT_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = SUPPORT_DIRECTORY.parents[1]
CLI_PATH = Path(sys.executable).with_name("fl-crypt")

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")

TINY_OVERRIDES = [
    "model.pretrained=false",
    "model.image_size=8",
    "+model.options={depth:2,embed_dim:24,patch_size:4}",
    "data.train_size=96",
    "data.test_size=40",
    "federation.clients=2",
    "federation.rounds=2",
    "train.lr=0.02",
    "train.threads=1",
    "train.precision=fp32",
    "device=cpu",
    "report=false",
    f"code_dirs=['{SUPPORT_DIRECTORY}']",
]

SEDA_OVERRIDES = [
    "client=seda",
    "client.ensemble.m=2",
    "client.ensemble.rounds=2",
    "client.student.rounds=2",
    "client.student.width=8",
    "hooks.robustness.budget.examples=8",
    "hooks.robustness.budget.pgd_steps=2",
]


def build_tiny_overrides(*overrides):
    """Return `TINY_OVERRIDES` plus `overrides`, keeping the last override of each key."""
    override_by_key = {
        override.partition("=")[0]: override for override in (*TINY_OVERRIDES, *overrides)
    }
    return list(override_by_key.values())


def build_sleeping_overrides(pid_path, **options):
    """Return the overrides that select `plugins.SleepingMode` with the given `options`."""
    return [
        "client._target_=plugins.SleepingMode",
        f"+client.pid_path={pid_path}",
        *(f"+client.{name}={value}" for name, value in options.items()),
    ]


class TinyRunner:
    """Starts tiny runs under one directory, with one keystore.

    Attributes:
        directory: The parent of every output directory, and the commands' working directory.
        keystore: The keystore that all the runs share.
        last_directory: The `output_dir` in the most recently built overrides.
    """

    def __init__(self, directory):
        self.directory = directory
        self.keystore = directory / "keystore"
        self._run_indices = itertools.count()
        self._process_marker = secrets.token_hex(8)

    def build_overrides(self, *overrides):
        """Return the overrides of a tiny run with a new output directory."""
        self.last_directory = self.directory / f"run{next(self._run_indices)}"
        return build_tiny_overrides(
            f"output_dir={self.last_directory}", f"keystore={self.keystore}", *overrides
        )

    def run(self, *overrides):
        """Execute a tiny run in this process, and return its results."""
        return fl_crypt.run(self.build_overrides(*overrides))

    def start_command(self, *arguments, command=(CLI_PATH,), **environment):
        """Start the CLI with extra `environment` variables, and return its process."""
        # Without SPT_NOENV, Ray overwrites the marker with its process titles.
        marker_variables = {"TEST_MARKER": self._process_marker, "SPT_NOENV": "1"}
        return subprocess.Popen(
            [*command, *arguments],
            cwd=self.directory,
            env=os.environ | marker_variables | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell's background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    def run_command(self, *arguments, **options):
        """Run the CLI to completion, and return its exit code and output."""
        return wait_for_exit(self.start_command(*arguments, **options))

    def read_results(self, run_directory=None):
        """Return the content of results.json, by default that of `last_directory`."""
        return json.loads(((run_directory or self.last_directory) / "results.json").read_text())

    def write_shadowing_modules(self):
        """Write files that have our top-level packages' names, and exit if they are imported."""
        for name in ("clients.py", "strategies.py", "conf/__init__.py", "conf/config.yaml"):
            path = self.directory / name
            path.parent.mkdir(exist_ok=True)
            path.write_text("raise SystemExit('a file of the user was read')")

    def list_processes(self):
        """Return every live process that descends from a command of this runner."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARKER") == self._process_marker:
                    processes.append(process)
        return processes


def wait_for_exit(process, timeout=400):
    """Return the exit code and output of `process`, which is killed after `timeout` seconds."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, output


def wait_until(condition, timeout=240):
    """Poll `condition` for at most `timeout` seconds, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
    return value


def write_parquet(directory, train_labels, test_labels, class_count=3, seed=0):
    """Write random 8x8 images with CIFAR-10's columns, and return them by split name."""
    rng = np.random.default_rng(seed)
    class_label = datasets.ClassLabel(names=[f"class {label}" for label in range(class_count)])
    features = datasets.Features(img=datasets.Image(), label=class_label)
    directory.mkdir(parents=True, exist_ok=True)
    images_by_split = {}
    for split_name, labels in (("train", train_labels), ("test", test_labels)):
        images = rng.integers(256, size=(len(labels), 8, 8, 3), dtype=np.uint8)
        columns = {"img": list(map(Image.fromarray, images)), "label": list(labels)}
        dataset = datasets.Dataset.from_dict(columns, features)
        dataset.to_parquet(directory / f"{split_name}.parquet")
        images_by_split[split_name] = images
    return images_by_split


def write_class_directories(root, counts, size=(8, 8)):
    """Write solid images whose red channel identifies their directory's name, and return `root`.

    `counts` maps each directory, relative to `root`, to its number of images.
    """
    for directory, count in counts.items():
        (root / directory).mkdir(parents=True)
        red_value = get_class_red_value(Path(directory).name)
        for index in range(count):
            Image.new("RGB", size, (red_value, index, 0)).save(root / directory / f"{index}.png")
    return root


def get_class_red_value(class_name):
    """Return the red value that `write_class_directories` gives the images of a class."""
    return sum(unicodedata.normalize("NFC", class_name).encode()) * 37 % 256


def write_split_key(keystore, seed=0):
    """Write a fixed split key into `keystore`, so that DP-SGD's split is reproducible."""
    identity = X25519PrivateKey.from_private_bytes(np.random.default_rng(seed).bytes(32))
    (keystore / "data").mkdir(parents=True, exist_ok=True)
    (keystore / "data/identity.pem").write_bytes(
        identity.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )


def list_secret_encodings(keystore):
    """Return every private key and cipher key in `keystore`, raw and as hex, base64 and PEM."""
    encodings = []
    for party_directory in keystore.iterdir():
        store = Keystore(keystore, party_directory.name)
        cipher_secrets = [
            store.load_key(path.stem).secret for path in party_directory.glob("*.key")
        ]
        for secret in [store.identity.private_bytes_raw(), *cipher_secrets]:
            encodings += [secret, secret.hex().encode(), base64.b64encode(secret)[:40]]
        encodings.append((party_directory / "identity.pem").read_bytes().splitlines()[1])
    return encodings


def snapshot_files(*directories):
    """Return the content of every file under `directories`, by path."""
    return {
        path: path.read_bytes()
        for directory in directories
        for path in directory.rglob("*")
        if path.is_file()
    }


def find_files_containing(directory, byte_strings):
    """Return the files under the non-empty `directory` that contain any of `byte_strings`."""
    content_by_path = snapshot_files(directory)
    assert content_by_path, f"{directory} has no files"
    return [
        path
        for path, content in content_by_path.items()
        if any(byte_string in content for byte_string in byte_strings)
    ]


def load_saved_model(run_directory):
    """Load a run's plaintext ViT with timm alone, in evaluation mode."""
    return timm.create_model(f"local-dir:{run_directory}/private/model", pretrained=True).eval()


def load_checkpoint_weights(run_directory, stage="vit"):
    """Return a stage's flat weights from the run's checkpoint."""
    return checkpoint.load_checkpoint(StoredRun(RunDirectory(run_directory)))[stage].weights


def open_client_model(run_directory, keystore, client_id, party=None):
    """Open a client's sealed model with the identity of `party`, by default the client's own.

    Returns:
        The model's tensors, and the expected ones: the run's plaintext model encrypted under the
        client's key.
    """
    store = Keystore(keystore, party or f"client-{client_id}")
    sealed_directory = run_directory / "sealed"
    client_path = sealed_directory / f"client-{client_id}.sealed"
    client_file = SealedFile(client_path.read_bytes(), "model")
    body_file = SealedFile((sealed_directory / "body.sealed").read_bytes(), "body")
    tensors, _ = open_model(client_file, body_file, store.identity)
    key = store.load_key(client_file.header.key_id)
    expected = encrypt_model(load_saved_model(run_directory), key).state_dict()
    return tensors, {f"vit.{name}": tensor for name, tensor in expected.items()}
