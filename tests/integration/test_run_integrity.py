"""After any change or damage to a run, a command gives the right result or changes no file."""

import json
import random
import shutil
from contextlib import contextmanager, nullcontext

import pytest
import torch
from flwr.app import Error, Message
from helpers import (
    SEDA_OVERRIDES,
    TinyRunner,
    open_client_model,
    snapshot_files,
    write_class_directories,
)
from PIL import Image
from tampering import is_train_request, run_with_tampering

import fl_crypt
from fl_crypt.runs.directory import CHECKPOINT_FILE, RunDirectory
from fl_crypt.runs.model_source import MODEL_WEIGHTS_FILE
from fl_crypt.system.errors import InputError

THREE_ROUNDS = ["federation.rounds=3"]
MAX_ROUND_COUNT = 4


def run_on_directories(runner, *overrides):
    """Run on all images of three class directories in `runner.directory / "images"`."""
    image_directory = runner.directory / "images"
    if not image_directory.exists():
        write_class_directories(image_directory, {"a": 20, "b": 20, "c": 20})
    all_images = ["data.train_size=null", "data.test_size=null"]
    return runner.run("data=folder", f"data.path={image_directory}", *all_images, *overrides)


def flip_bit(path, index=-3):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def swap_paths(first, second):
    temporary = first.rename(first.with_name("swapped"))
    second.rename(first)
    temporary.rename(second)


def remove_path(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def replace_directory(source, target):
    shutil.rmtree(target)
    shutil.copytree(source, target)


def export_last_run(runner):
    """Export client 0's sealed model, and return its key id."""
    recipient = fl_crypt.identity(keystore=runner.directory / "provider")
    output_directory = runner.directory / "exported"
    shutil.rmtree(output_directory, ignore_errors=True)
    return fl_crypt.export(runner.last_directory, output_directory, to=recipient, client=0)


@contextmanager
def expect_rejection(runner, message):
    """Assert that the block raises InputError, and changes neither the run nor the keystore."""
    initial_files = snapshot_files(runner.last_directory, runner.keystore)
    with pytest.raises(InputError, match=message):
        yield
    assert snapshot_files(runner.last_directory, runner.keystore) == initial_files


def assert_keys_open_models(run_directory, keystore):
    for client in json.loads((run_directory / "results.json").read_text())["clients"]:
        assert (keystore / f"client-{client['id']}/{client['key_id']}.key").exists()
        torch.testing.assert_close(*open_client_model(run_directory, keystore, client["id"]))


def overwrite_class(image_directory):
    for index in range(20):
        Image.new("RGB", (8, 8), (index, 9, 9)).save(image_directory / f"a/{index}.png")


DATA_CHANGES = {
    "holds other": lambda root: swap_paths(root / "a", root / "b"),
    "the classes are a, b, d, and were a, b, c": lambda root: (root / "c").rename(root / "d"),
    "holds other images": lambda root: swap_paths(root / "a/1.png", root / "b/1.png"),
    "other images or labels": overwrite_class,
    "there are 49 train images, and were 48": (
        lambda root: Image.new("L", (8, 8)).save(root / "a/new.png")
    ),
}


@pytest.mark.parametrize("message", DATA_CHANGES)
def test_commands_reject_changed_data(runner, message):
    run_on_directories(runner)
    DATA_CHANGES[message](runner.directory / "images")

    with expect_rejection(runner, message):
        fl_crypt.resume(runner.last_directory, THREE_ROUNDS)
    with expect_rejection(runner, message):
        fl_crypt.audit(runner.last_directory)
    with expect_rejection(runner, message):
        fl_crypt.robustness(runner.last_directory)
    with expect_rejection(runner, message):  # from the clients' fingerprints, as in a deployment
        run_with_tampering(runner, resume_directory=runner.last_directory)


def test_resume_accepts_and_stores_moved_data_and_keystore(runner):
    expected = run_on_directories(runner, *THREE_ROUNDS)
    initial = run_on_directories(runner)
    data_path = (runner.directory / "images").rename(runner.directory / "moved")
    keystore = runner.keystore.rename(runner.directory / "keys")

    moved = fl_crypt.resume(
        runner.last_directory, [f"data.path={data_path}", f"keystore={keystore}"]
    )
    resumed = fl_crypt.resume(runner.last_directory, THREE_ROUNDS)

    assert moved["clients"] == initial["clients"]
    assert resumed["model_sha256"] == expected["model_sha256"]
    assert_keys_open_models(runner.last_directory, keystore)
    assert not runner.keystore.exists()


def test_config_file_allows_only_edits_of_execution_settings(runner):
    runner.run()
    replace_text(runner.last_directory / "config.yaml", "quorum: 0.5", "quorum: 1.0")
    fl_crypt.report(runner.last_directory)

    replace_text(runner.last_directory / "config.yaml", "lr: 0.02", "lr: 0.5")
    for command in (fl_crypt.resume, fl_crypt.report, fl_crypt.rotate):
        with expect_rejection(runner, r"train\.lr=0\.5, but .* with 0\.02"):
            command(runner.last_directory)


def test_resume_rejects_changed_base_model_that_rotate_does_not_need(runner):
    runner.run()
    base_model = runner.last_directory / "private/model"
    runner.run(f"model.name=local-dir:{base_model}", "model.pretrained=true")

    replace_text(base_model / "config.json", "0.5", "0.25")
    with expect_rejection(runner, "now has pretrained_cfg.mean"):
        fl_crypt.resume(runner.last_directory, THREE_ROUNDS)

    shutil.rmtree(base_model)
    fl_crypt.rotate(runner.last_directory)
    assert_keys_open_models(runner.last_directory, runner.keystore)


def test_run_without_private_directory_is_read_only(runner):
    results = runner.run()
    shutil.rmtree(runner.last_directory / "private")

    assert fl_crypt.resume(runner.last_directory) == results
    with expect_rejection(runner, "private is missing"):
        fl_crypt.resume(runner.last_directory, THREE_ROUNDS)
    with expect_rejection(runner, "private is missing"):
        fl_crypt.rotate(runner.last_directory)
    assert export_last_run(runner) == results["clients"][0]["key_id"]
    assert not (runner.last_directory / "private").exists()


@pytest.mark.parametrize(
    "name", [CHECKPOINT_FILE, MODEL_WEIGHTS_FILE, "sealed/body.sealed", "sealed/client-0.sealed"]
)
def test_commands_name_corrupt_stale_or_foreign_file(runner, name):
    runner.run("seed=1")
    foreign_content = (runner.last_directory / name).read_bytes()
    runner.run("federation.rounds=1")
    path = runner.last_directory / name
    stale_content = path.read_bytes()
    fl_crypt.resume(runner.last_directory, ["federation.rounds=2"])
    flip_bit(path)

    for content in (path.read_bytes(), stale_content, foreign_content):
        path.write_bytes(content)
        for command in (fl_crypt.rotate, fl_crypt.resume):
            with expect_rejection(runner, f"{name} is not the file that this run wrote.*restore"):
                command(runner.last_directory)

    if name != CHECKPOINT_FILE:  # the remedy that the message gives
        path.unlink()
        fl_crypt.resume(runner.last_directory)
        assert_keys_open_models(runner.last_directory, runner.keystore)


def test_commands_reject_invalid_results_until_backup_restores_them(runner):
    foreign_text = json.dumps(runner.run())
    stale_text = json.dumps(runner.run())
    fl_crypt.rotate(runner.last_directory)
    results = runner.read_results()
    path = runner.last_directory / "results.json"
    edited_text = json.dumps(results | {"final": results["final"] | {"plain_accuracy": 1.0}})
    incomplete_text = json.dumps({name: results[name] for name in ("format", "status")})
    malformed_texts = ["", "{}", "[1]", stale_text[:99], "[" * 3000]
    commands = [
        fl_crypt.resume,
        fl_crypt.report,
        fl_crypt.rotate,
        lambda _: export_last_run(runner),
    ]

    for text in (foreign_text, stale_text, edited_text, incomplete_text, *malformed_texts):
        path.write_text(text)
        for command in commands:
            with expect_rejection(runner, "deleting results.json brings back"):
                command(runner.last_directory)

    path.unlink()
    assert fl_crypt.resume(runner.last_directory)["clients"] == results["clients"]
    assert runner.read_results()["clients"] == results["clients"]

    reformatted_text = json.dumps(runner.read_results(), indent=4, sort_keys=True)
    path.write_text(reformatted_text.replace("\n", "\r\n"))
    fl_crypt.rotate(runner.last_directory)


@pytest.mark.parametrize("is_delivery_incomplete", [False, True])
@pytest.mark.parametrize(
    ("lost_pattern", "expected_client_ids"),
    [
        ("keystore/client-0", {0}),
        ("keystore/client-0/*.key", {0}),
        ("keystore/client-0/identity.pem", {0}),
        ("run0/sealed", {0, 1}),
        ("run0/sealed/body.sealed", {0, 1}),
        ("run0/sealed/client-0.sealed", {0}),
    ],
)
def test_resume_reissues_lost_keys_and_logs_it(
    runner, lost_pattern, expected_client_ids, is_delivery_incomplete
):
    def drop_last_key_reply(client_id, request, reply):
        is_last_key = client_id == 2 and request.metadata.message_type == "query.key"
        if is_delivery_incomplete and is_last_key:
            return Message(Error(0, "gone"), reply_to=request)
        return reply

    with pytest.raises(fl_crypt.FlCryptError) if is_delivery_incomplete else nullcontext():
        run_with_tampering(runner, "federation.clients=3", tamper=drop_last_key_reply)
    initial = runner.read_results()
    (lost_path,) = runner.directory.glob(lost_pattern)
    remove_path(lost_path)

    resumed = fl_crypt.resume(runner.last_directory)

    reissued_client_ids = {
        client_id
        for client_id in (0, 1)
        if resumed["clients"][client_id]["key_id"] != initial["clients"][client_id]["key_id"]
    }
    assert reissued_client_ids == expected_client_ids
    assert resumed["status"] == "finished"
    assert resumed["model_sha256"] == initial["model_sha256"]
    final_accuracy = resumed["rounds"][-1]["accuracy"]
    assert resumed["final"]["encrypted_accuracy"] == pytest.approx(final_accuracy)
    assert "issuing new keys" in (runner.last_directory / "run.log").read_text()
    assert_keys_open_models(runner.last_directory, runner.keystore)


def test_resume_rejects_wrong_keystore(runner):
    missing_keystore = runner.directory / "keystoer"
    foreign_keystore = runner.directory / "other"
    runner.run(f"keystore={foreign_keystore}")
    runner.run()
    problems = {
        missing_keystore: "does not exist",
        foreign_keystore: "holds none of the run's identities",
    }

    for overrides in ([], THREE_ROUNDS):
        for keystore, problem in problems.items():
            with expect_rejection(runner, f"the keystore {keystore} {problem}"):
                fl_crypt.resume(runner.last_directory, [f"keystore={keystore}", *overrides])

    assert not missing_keystore.exists()


def test_resume_replaces_lost_keystore_once_sealed_files_are_moved(runner):
    initial = runner.run()
    sealed_directory = runner.last_directory / "sealed"
    shutil.rmtree(runner.keystore)

    with expect_rejection(runner, f"move {sealed_directory} away"):
        fl_crypt.resume(runner.last_directory)
    sealed_directory.rename(runner.directory / "old")

    assert fl_crypt.resume(runner.last_directory)["model_sha256"] == initial["model_sha256"]
    assert_keys_open_models(runner.last_directory, runner.keystore)


def test_teacher_without_class_names_is_rejected_only_for_new_run(runner):
    """Format 1 accepted any head with the right number of classes."""
    run_on_directories(runner, "encryption=none")
    teacher = runner.last_directory / "private/model"
    overrides = [
        *(item for item in SEDA_OVERRIDES if not item.startswith(("client.ensemble.", "hooks."))),
        "client.fine_tune=false",
        "client.ensemble=null",
        "client.student.teacher=vit",
        "~hooks.robustness",
        "model.pretrained=true",
        f"model.name=local-dir:{teacher}",
    ]
    expected = run_on_directories(runner, *overrides, "client.student.rounds=3")
    run_on_directories(runner, *overrides)
    replace_text(teacher / "config.json", '"label_names"', '"unused"')

    resumed = fl_crypt.resume(runner.last_directory, ["client.student.rounds=3"])

    assert resumed["model_sha256"] == expected["model_sha256"]
    with pytest.raises(InputError, match=r"needs a model\.name trained on these classes"):
        run_on_directories(runner, *overrides)


def test_resume_keeps_rotated_keys_faults_and_valid_attack_results(runner):
    def drop_first_update(client_id, request, reply):
        if client_id == 1 and is_train_request(request) and not runner.read_results()["rounds"]:
            return Message(Error(0, "gone"), reply_to=request)
        return reply

    def get_robustness_rows(results, model):
        return [row for row in results["robustness"] if row["model"] == model]

    run_with_tampering(runner, *SEDA_OVERRIDES, tamper=drop_first_update)
    attacked = fl_crypt.robustness(
        runner.last_directory, examples=4, attacks=["fgsm"], extraction_queries=0
    )
    rotated_key_ids = fl_crypt.rotate(runner.last_directory)
    (runner.last_directory / "sealed/client-1.sealed").unlink()

    repaired = fl_crypt.resume(runner.last_directory)
    assert repaired["clients"][0]["key_id"] == rotated_key_ids[0]
    assert repaired["robustness"] == attacked["robustness"]
    assert len(repaired["faults"]) == 1

    extended = fl_crypt.resume(runner.last_directory, ["client.student.rounds=3"])
    assert get_robustness_rows(extended, "vit") == get_robustness_rows(attacked, "vit")
    assert extended["faults"] == attacked["faults"]
    assert {row["form"] for row in get_robustness_rows(extended, "student")} == {"short"}


def test_rotate_of_one_client_needs_no_other_clients_file(runner):
    runner.run()
    (runner.last_directory / "sealed/client-1.sealed").unlink()

    with expect_rejection(runner, "client-1.sealed is missing"):
        fl_crypt.rotate(runner.last_directory)
    key_ids = fl_crypt.rotate(runner.last_directory, 0)

    assert key_ids == {0: runner.read_results()["clients"][0]["key_id"]}
    torch.testing.assert_close(*open_client_model(runner.last_directory, runner.keystore, 0))


def test_resume_removes_only_own_temporary_files(runner):
    overrides = runner.build_overrides()
    user_names = (".tmpNotes1", "sub/.x.partial", ".x.12345678.partial")
    user_paths = [runner.last_directory / name for name in user_names]
    (runner.last_directory / "sub").mkdir(parents=True)
    for path in user_paths:
        path.write_text("notes")
    fl_crypt.run(overrides)
    temporary_path = runner.last_directory / ".results.json.0123abcd.fl-crypt-partial"
    temporary_path.touch()

    fl_crypt.resume(runner.last_directory, THREE_ROUNDS)

    assert all(path.exists() for path in user_paths)
    assert not temporary_path.exists()


def test_commit_survives_kill_before_files_are_moved(runner, monkeypatch):
    def exit_process(*_):
        raise SystemExit

    runner.run()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "move", exit_process)
        fl_crypt.rotate(runner.last_directory)

    assert export_last_run(runner) == runner.read_results()["clients"][0]["key_id"]
    fl_crypt.rotate(runner.last_directory, 1)
    assert_keys_open_models(runner.last_directory, runner.keystore)


@pytest.fixture(scope="module")
def sha256_by_round_count(tmp_path_factory):
    runner = TinyRunner(tmp_path_factory.mktemp("reference"))
    return {
        count: run_on_directories(runner, f"federation.rounds={count}")["model_sha256"]
        for count in range(1, MAX_ROUND_COUNT + 1)
    }


class RunFuzzer:
    """Applies random damage and random commands to one run, and checks each command's result."""

    def __init__(self, runner, sha256_by_round_count, seed):
        self.runner = runner
        self.sha256_by_round_count = sha256_by_round_count
        self.rng = random.Random(seed)
        run_on_directories(runner, "seed=1")
        self.foreign_run = runner.last_directory
        run_on_directories(runner, "federation.rounds=1")
        self.directory = runner.last_directory
        self.stale_copy = shutil.copytree(self.directory, runner.directory / "stale")
        self.backup = shutil.copytree(self.directory, runner.directory / "backup")
        self.round_count = 1
        self.is_data_swapped = False

    @property
    def expected_sha256(self):
        return self.sha256_by_round_count[self.round_count]

    def damage_run(self):
        candidates = (*self.directory.rglob("*"), *self.runner.keystore.glob("client-*"))
        path = self.rng.choice(sorted(path for path in candidates if path.name != "lock"))
        replacement = None
        if self.directory in path.parents:
            other_run = self.rng.choice([self.stale_copy, self.foreign_run])
            replacement = other_run / path.relative_to(self.directory)

        match self.rng.choice(["delete", "flip", "truncate", "replace", "replace", "data"]):
            case "data":
                self.swap_classes()
            case "replace" if replacement and replacement.is_dir():
                shutil.copytree(replacement, path, dirs_exist_ok=True)
            case "replace" if replacement and replacement.exists():
                shutil.copy(replacement, path)
            case "flip" if path.is_file() and path.stat().st_size and path.name != "config.yaml":
                flip_bit(path, self.rng.randrange(path.stat().st_size))
            case "truncate" if path.is_file():
                path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
            case _:
                remove_path(path)

    def swap_classes(self):
        swap_paths(self.runner.directory / "images/a", self.runner.directory / "images/b")
        self.is_data_swapped = not self.is_data_swapped

    def restore_backup(self):
        """Apply the remedy that the error messages give."""
        replace_directory(self.backup, self.directory)
        if self.is_data_swapped:
            self.swap_classes()
        self.round_count = len(self.runner.read_results()["rounds"])
        fl_crypt.resume(self.directory)
        replace_directory(self.directory, self.backup)

    def run_random_command(self):
        """Return whether the command was accepted. A rejected one must change no file."""
        checks = [
            self.check_added_round,
            self.check_resume,
            self.check_resume,
            self.check_rotate,
            self.check_export,
            self.check_robustness,
        ]
        initial_files = snapshot_files(self.directory, self.runner.keystore)
        try:
            self.rng.choice(checks)()
        except InputError:
            assert snapshot_files(self.directory, self.runner.keystore) == initial_files
            return False
        return True

    def check_added_round(self):
        round_count = min(self.round_count + 1, MAX_ROUND_COUNT)
        results = fl_crypt.resume(self.directory, [f"federation.rounds={round_count}"])
        self.round_count = round_count
        assert results["model_sha256"] == self.expected_sha256
        assert_keys_open_models(self.directory, self.runner.keystore)

    def check_resume(self):
        assert fl_crypt.resume(self.directory)["model_sha256"] == self.expected_sha256
        if (self.directory / "private").exists():
            assert_keys_open_models(self.directory, self.runner.keystore)

    def check_rotate(self):
        (key_id,) = fl_crypt.rotate(self.directory, 0).values()
        results = self.runner.read_results()
        assert results["clients"][0]["key_id"] == key_id
        assert results["model_sha256"] == self.expected_sha256
        torch.testing.assert_close(*open_client_model(self.directory, self.runner.keystore, 0))

    def check_export(self):
        key_id = export_last_run(self.runner)
        assert key_id == RunDirectory(self.directory).read_results()["clients"][0]["key_id"]

    def check_robustness(self):
        results = fl_crypt.robustness(
            self.directory, attacks=["fgsm"], epsilons=[0.03], extraction_queries=0
        )
        clean_row = next(row for row in results["robustness"] if row["attack"] == "none")
        assert clean_row["accuracy"] == pytest.approx(results["final"]["plain_accuracy"])
        assert not self.is_data_swapped


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (3, 4, 5))]
)
def test_commands_are_correct_or_rejected_under_random_damage(runner, sha256_by_round_count, seed):
    fuzzer = RunFuzzer(runner, sha256_by_round_count, seed)
    outcomes = set()
    for _ in range(25):
        if fuzzer.rng.random() < 0.6:
            fuzzer.damage_run()
        is_accepted = fuzzer.run_random_command()
        outcomes.add(is_accepted)
        if not is_accepted:
            fuzzer.restore_backup()
    assert outcomes == {True, False}
