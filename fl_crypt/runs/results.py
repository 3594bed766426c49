"""The schema of results.json, and metrics derived from it. See docs/reference/formats.md."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, Literal, NotRequired, cast

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from fl_crypt.system.errors import describe_error

RUN_FORMAT = 2

# results.json as users, hooks and reports receive it: a `RunResults`, with any keys that they add.
Results = dict[str, Any]


class CipherComparisonResult(TypedDict):
    """A model's plaintext and encrypted accuracy, and its no-key and wrong-key baselines."""

    plain_accuracy: float | None
    encrypted_accuracy: float | None
    max_logit_difference: float | None
    no_key_accuracy: float | None
    wrong_key_accuracy: float | None


class MetricsResult(TypedDict):
    """A model's metrics over all clients' evaluation images."""

    accuracy: float | None
    loss: float | None
    balanced_accuracy: NotRequired[float | None]
    macro_f1: NotRequired[float | None]
    macro_auc: NotRequired[float | None]
    calibration_error: NotRequired[float | None]
    worst_client_accuracy: NotRequired[float | None]
    client_accuracy_std: NotRequired[float | None]


class RoundResult(MetricsResult):
    """One round: its participants, its time and traffic, and the metrics of its global model."""

    stage: str
    round: int
    split: NotRequired[Literal["test", "validation"]]
    test_examples: int | None
    train_loss: float | None
    clients: list[int]
    seconds: float
    bytes_to_clients: NotRequired[int]
    bytes_from_clients: NotRequired[int]
    epsilon: NotRequired[float]


class ClientResult(CipherComparisonResult):
    """One client: its data fingerprint, its key id, and its comparison for each model."""

    id: int
    site: NotRequired[str | None]
    key_id: str | None
    train_examples: int
    test_examples: int
    label_counts: list[int] | None
    data_sha256: NotRequired[str | None]
    data_tag: NotRequired[str | None]
    models: NotRequired[dict[str, CipherComparisonResult]]


class ModelResult(CipherComparisonResult):
    """The comparison for one stage's final model, over all clients."""

    encrypted: bool


class FaultResult(TypedDict):
    """A client's reply that was missing or was excluded."""

    client: int
    step: str
    reason: str


class Privacy(TypedDict):
    """The privacy loss so far. `neighbours` describes the adjacency relation that it holds for."""

    epsilon: float
    delta: float
    neighbours: str
    replace_one_epsilon: NotRequired[float]
    prior_epsilon: NotRequired[float]  # the part of `epsilon` that the initial weights had spent


class RunResults(TypedDict):
    """The fields that the server writes. Those that a stored run may lack are not required."""

    format: int
    run_id: NotRequired[str]
    status: Literal["running", "finished", "failed", "interrupted"]
    error: str | None
    output_dir: str | None
    model_sha256: str | None
    fixed_sha256: NotRequired[str | None]
    classes: list[str]
    image_shape: list[int] | None
    scored_split: NotRequired[Literal["test", "validation"]]
    pixel_range: NotRequired[list[float] | None]
    personal: NotRequired[bool]
    secure: NotRequired[bool]
    kept_round: NotRequired[int | None]
    head_start: NotRequired[RoundResult]  # round 0, if the LDA head initialisation ran
    rounds: list[RoundResult]
    confusion: NotRequired[dict[str, list[list[int]]]]
    privacy: NotRequired[Privacy]
    final: CipherComparisonResult
    final_metrics: NotRequired[MetricsResult]
    models: dict[str, ModelResult]
    clients: list[ClientResult]
    faults: list[FaultResult]
    warnings: NotRequired[list[str]]  # those of the latest `run` or `resume` that did any work
    machines: list[str]
    versions: dict[str, str]


COMPARISON_FIELDS = tuple(CipherComparisonResult.__annotations__)
_RESULTS_ADAPTER = TypeAdapter(RunResults)


def validate_result_fields(results: Results) -> None:
    """Raise pydantic's ValidationError unless `results` matches `RunResults`, plus any keys."""
    _RESULTS_ADAPTER.validate_python(results)


def create_empty_comparison() -> CipherComparisonResult:
    """Return a comparison in which every field is None."""
    return cast(CipherComparisonResult, dict.fromkeys(COMPARISON_FIELDS))


def create_results() -> Any:
    """Return the `RunResults` of a run that has not started."""
    return RunResults(
        format=RUN_FORMAT,
        status="running",
        error=None,
        output_dir=None,
        model_sha256=None,
        classes=[],
        image_shape=None,
        rounds=[],
        final=create_empty_comparison(),
        models={},
        clients=[],
        faults=[],
        machines=[],
        versions={name: version(name) for name in ("flwr", "timm", "torch")},
    )


def create_round_result(stage: str, round_number: int) -> RoundResult:
    """Return the entry of a round that has not started: no cost, and no metrics."""
    return RoundResult(
        stage=stage,
        round=round_number,
        accuracy=None,
        loss=None,
        test_examples=None,
        train_loss=None,
        clients=[],
        seconds=0,
        bytes_to_clients=0,
        bytes_from_clients=0,
    )


def mark_stopped(results: Results | RunResults, error: BaseException) -> None:
    """Set `status` and `error` in the `results` of a run that `error` has ended."""
    is_interrupted = isinstance(error, KeyboardInterrupt)
    results["status"] = "interrupted" if is_interrupted else "failed"
    results["error"] = None if is_interrupted else describe_error(error)


def aggregate_comparisons(
    comparisons: Sequence[Mapping[str, Any]], example_counts: Sequence[int]
) -> CipherComparisonResult:
    """Return the clients' weighted mean accuracies, and their maximum logit difference.

    A field is None unless every client with test images has it, so all cover the same images.

    Args:
        comparisons: Each client's `CipherComparisonResult`.
        example_counts: Each client's number of test images, which is its weight.
    """
    aggregate: Any = create_empty_comparison()
    for field in COMPARISON_FIELDS:
        weighted_values = [
            (comparison[field], count)
            for comparison, count in zip(comparisons, example_counts, strict=True)
            if count
        ]
        if not weighted_values or any(value is None for value, _ in weighted_values):
            continue
        if field == "max_logit_difference":
            aggregate[field] = max(value for value, _ in weighted_values)
        else:
            mean = sum(value * count for value, count in weighted_values) / sum(example_counts)
            aggregate[field] = round(mean, 12)  # equal counts of correct images give equal values
    return aggregate


def has_partial_confusion(results: RunResults, stage: str) -> bool:
    """Return whether `stage` has a confusion matrix of fewer images than the clients' test sets."""
    cells = results.get("confusion", {}).get(stage)
    test_count = sum(client["test_examples"] for client in results["clients"])
    return cells is not None and sum(count for *_, count in cells) < test_count


def get_round_entries(results: Results | RunResults) -> list[Any]:
    """Return every `RoundResult` in order: `head_start` (round 0), if it ran, then `rounds`."""
    head_start = [results["head_start"]] if "head_start" in results else []
    return [*head_start, *results.get("rounds", [])]


def get_values_by_round(results: Results, stage: str, field: str) -> dict[int, float]:
    """Return a `RoundResult` field by round number, for the rounds of `stage` that have it."""
    return {
        entry["round"]: entry[field]
        for entry in get_round_entries(results)
        if entry["stage"] == stage and entry.get(field) is not None
    }


def compute_run_totals(results: Results) -> dict[str, Any]:
    """Return the ViT's final metrics, and the whole run's `seconds`, `bytes` and `epsilon`.

    The totals include round 0. A value that the run did not record is None.
    """
    entries = get_round_entries(results)
    vit_entries = [entry for entry in entries if entry["stage"] == "vit"]
    metrics = results.get("final_metrics", vit_entries[-1] if vit_entries else {})
    byte_counts = [
        entry.get(field)
        for entry in entries
        for field in ("bytes_to_clients", "bytes_from_clients")
    ]
    return {
        **{name: metrics.get(name) for name in MetricsResult.__annotations__},
        "seconds": sum(entry["seconds"] for entry in entries),
        "bytes": None if None in byte_counts else sum(byte_counts),
        "epsilon": results.get("privacy", {}).get("epsilon"),
    }


def get_stage_display_name(stage: str) -> str:
    """Return the name of a stage's model in messages."""
    return {"vit": "ViT", "blind": "homomorphic student"}.get(stage, stage)
