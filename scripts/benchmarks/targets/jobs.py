"""The jobs of the table's rows. `data_path` is a directory of CIFAR-10's parquet files."""

from dataclasses import replace

from baselines.launcher import BASELINE_OVERRIDES, VIT_TINY, TrainingJob

from targets.table import MIN_ROUND_COUNT

# The baselines write no report.
_SHARED_OVERRIDES = (*BASELINE_OVERRIDES, "train.precision=fp32", "report=false")
_MAX_QUICK_CLIENT_COUNT = 8
_QUICK_IMAGES_PER_CLIENT = 4


def add_overrides(job: TrainingJob, *overrides: str) -> TrainingJob:
    return replace(job, overrides=(*job.overrides, *overrides))


def build_many_clients_job(data_path: str, client_count: int = 1000) -> TrainingJob:
    """Return a job with 50 clients a round, who have 50,000 images among all `client_count`."""
    return add_overrides(
        _build_job(data_path, clients=client_count, train=50_000, test=1000, rounds=10),
        *_build_random_vit_overrides(depth=4, width=48),
        "model.image_size=32",
        "+model.options.patch_size=8",
        f"federation.fraction={50 / client_count}",
        "train.batch_size=10",
        "train.lr=0.01",
    )


def build_population_job(data_path: str, client_count: int) -> TrainingJob:
    job = build_many_clients_job(data_path, client_count)
    return replace(job, train_size=5 * client_count, round_count=20)


def build_short_rounds_job(data_path: str, round_count: int) -> TrainingJob:
    return add_overrides(
        _build_job(data_path, clients=2, train=4, test=4, rounds=round_count),
        *_build_random_vit_overrides(depth=1, width=12),
        "model.image_size=32",
    )


def build_dirichlet_job(data_path: str, mode: str) -> TrainingJob:
    job = _build_job(data_path, clients=100, train=4000, test=200, rounds=6)
    return add_overrides(
        replace(job, dirichlet_alpha=0.1),
        "model.image_size=64",
        "model.positions=resample",
        "federation.fraction=0.1",
        f"train.mode={mode}",
        "train.lr=0.0003",
    )


def build_head_job(data_path: str) -> TrainingJob:
    return add_overrides(
        _build_job(data_path, clients=1000, train=20_000, test=1000, rounds=6),
        "model.image_size=32",
        "model.positions=resample",
        "federation.fraction=0.1",
        "train.mode=head",
    )


def build_large_clients_job(data_path: str, train_size: int) -> TrainingJob:
    return _build_job(data_path, clients=6, train=train_size, test=train_size // 4, rounds=4)


def build_paper_job(data_path: str, train_size: int) -> TrainingJob:
    """Return the paper's setting with fewer images and rounds, and the same share of tests."""
    return _build_job(data_path, clients=10, train=train_size, test=train_size // 5, rounds=4)


def build_fake_device_job(data_path: str) -> TrainingJob:
    job = replace(build_paper_job(data_path, 160), device="auto", round_count=MIN_ROUND_COUNT)
    return add_overrides(job, *_build_random_vit_overrides(depth=12, width=24), "runtime.workers=1")


def shrink_job(job: TrainingJob) -> TrainingJob:
    """Return a job that takes the same code paths in a few seconds."""
    client_count = min(job.client_count, _MAX_QUICK_CLIENT_COUNT)
    return replace(
        add_overrides(job, "federation.fraction=0.5"),
        client_count=client_count,
        train_size=_QUICK_IMAGES_PER_CLIENT * client_count,
        test_size=client_count,
        round_count=MIN_ROUND_COUNT,
        dirichlet_alpha=job.dirichlet_alpha and 1.0,  # leaves no shard empty
    )


def _build_job(data_path: str, *, clients: int, train: int, test: int, rounds: int) -> TrainingJob:
    return TrainingJob(
        data_path, clients, train, test, rounds, VIT_TINY, overrides=_SHARED_OVERRIDES
    )


def _build_random_vit_overrides(*, depth: int, width: int) -> list[str]:
    return [
        "model.pretrained=false",
        f"+model.options.depth={depth}",
        f"+model.options.embed_dim={width}",
    ]
