"""The tasks that replace messages within one machine: each covers many clients.

They are plain objects, which only a run's own worker processes receive as pickles.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Values
from fl_crypt.protocol.messages import (
    ClientStateRef,
    EvaluateRequest,
    FrozenWeightsDigest,
    ProtocolError,
    RunContext,
    TrainReply,
    TrainRequest,
)
from fl_crypt.system.error_codes import ErrorCode


@dataclass(frozen=True)
class CohortOptions:
    """How the in-process runtime executes cohorts.

    Attributes:
        size: `runtime.cohort_size`.
        parallelism: The number of cohorts that the machine is planned to train concurrently. It
            does not depend on `runtime.workers`, so results do not either.
    """

    size: int | Literal["auto"]
    parallelism: int


@dataclass(frozen=True)
class CohortTask:
    """The fields of every task.

    Attributes:
        weights: The global weights of the requested stage and of the earlier ones, by stage.
        example_count: The number of images that the task processes, which estimates its duration.
    """

    run_context: RunContext
    frozen_digest: FrozenWeightsDigest
    weights: dict[str, Weights]
    example_count: int


class CohortMember(NamedTuple):
    """One client of a `TrainTask`, with the values that the strategy sends to it."""

    client_id: int
    state_ref: ClientStateRef
    received: Values


@dataclass(frozen=True)
class TrainTask(CohortTask):
    """Requests the updates of `members`, which are in descending order of their image counts."""

    request: TrainRequest
    members: list[CohortMember]


@dataclass
class TrainResult:
    """The outcome of a `TrainTask`. Each member is in either `replies` or `failures`.

    Attributes:
        replies: The metadata of each client with a valid update.
        failures: For each other client, the code of its exception, or why its update is invalid.
        updates: Partial sums of the valid updates or, if the strategy needs each, those updates.
            Each comes with the id of its first client. An array may be a tensor on the device.
    """

    replies: dict[int, TrainReply] = field(default_factory=dict)
    failures: dict[int, ErrorCode | ProtocolError] = field(default_factory=dict)
    updates: list[tuple[int, Values]] = field(default_factory=list)


@dataclass(frozen=True)
class EvaluateTask(CohortTask):
    """Requests one pass of a shared model over the images of `client_ids`, in this batch size."""

    request: EvaluateRequest
    client_ids: range
    batch_size: int


class EvaluateResult(NamedTuple):
    """The outcome of an `EvaluateTask`.

    Attributes:
        counts: The numbers of images and of correct predictions, for each client with images.
        confusion: The (true, predicted, count) entries over all those images.
        totals: The result of `compute_metric_totals` over them.
    """

    counts: dict[int, tuple[int, int]]
    confusion: list[Any]
    totals: Values
