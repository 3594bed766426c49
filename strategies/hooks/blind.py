"""The hook of `client=blind`: it classifies a few test images under homomorphic encryption."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import PositiveInt, ValidationError
from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.homomorphic.ckks import import_sealapi
from fl_crypt.homomorphic.student import HOMOMORPHIC_STAGE
from fl_crypt.homomorphic.validation import ENCRYPTED_SAMPLE_QUERY, EncryptedSampleCounts
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.messages import ClientInfo
from fl_crypt.system.errors import InputError, RunError
from fl_crypt.system.logs import logger
from strategies.hooks import Hook
from strategies.state import ServerState


class EncryptedSample(Hook):
    """Evaluates the student under CKKS, the plaintext student and the ViT on the same images.

    Args:
        examples: The number of test images, over all clients.
    """

    def __init__(self, examples: PositiveInt) -> None:
        self._example_count = examples

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        if HOMOMORPHIC_STAGE not in models:
            raise InputError("hooks.blind needs client=blind")
        import_sealapi()

    def run(self, server: ServerState) -> None:
        sample_sizes = _allocate_examples(
            server.context.client_manager.clients, self._example_count
        )
        if not sample_sizes:
            return
        logger.info("Evaluating %d images under homomorphic encryption", sum(sample_sizes.values()))
        arguments = {client_id: {"examples": size} for client_id, size in sample_sizes.items()}
        answers = server.ask_mode(ENCRYPTED_SAMPLE_QUERY, arguments)
        client_counts = [
            _parse_counts(answers[client_id], client_id, size)
            for client_id, size in sample_sizes.items()
        ]

        result = _aggregate_counts(client_counts)
        server.results[HOMOMORPHIC_STAGE] = result
        logger.info(
            "On those: encrypted student %.1f%%, plaintext student %.1f%%, ViT %.1f%%."
            " %d of %d predictions equal the plaintext student's; %d are out of range",
            100 * result["encrypted_accuracy"],
            100 * result["plain_accuracy"],
            100 * result["vit_accuracy"],
            result["same_answer"],
            result["examples"],
            result["out_of_range"],
        )


def _allocate_examples(clients: Sequence[ClientInfo], example_count: int) -> dict[int, int]:
    """Return the sample size of each client, filling them in order of client id.

    That involves few clients. Each needs several seconds for key generation and encoding.
    """
    sample_sizes = {}
    remaining_count = example_count
    for client in clients:
        sample_size = min(remaining_count, client.test_examples)
        if sample_size:
            sample_sizes[client.client_id] = sample_size
            remaining_count -= sample_size
    return sample_sizes


def _parse_counts(answer: object, client_id: int, expected_count: int) -> EncryptedSampleCounts:
    with suppress(ValidationError):
        counts = EncryptedSampleCounts.model_validate(answer)
        if counts.examples == expected_count:
            return counts
    raise RunError(f"client {client_id}'s counts do not fit its {expected_count} requested images")


def _aggregate_counts(client_counts: Sequence[EncryptedSampleCounts]) -> dict[str, Any]:
    def sum_field(name: str) -> int:
        return sum(getattr(counts, name) for counts in client_counts)

    example_count = sum_field("examples")
    return {
        "examples": example_count,
        "same_answer": sum_field("same_answer"),
        "out_of_range": sum_field("out_of_range"),
        "encrypted_accuracy": sum_field("encrypted_correct") / example_count,
        "plain_accuracy": sum_field("plain_correct") / example_count,
        "vit_accuracy": sum_field("vit_correct") / example_count,
        "max_logit_difference": max(counts.max_logit_difference for counts in client_counts),
    }
