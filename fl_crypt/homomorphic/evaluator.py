"""Evaluating a circuit on ciphertexts, without the secret key.

SEAL's bindings hold the GIL, so queries run in parallel in processes. The workers are forked after
the diagonals are encoded, and so share one copy of them.
"""

import multiprocessing
import os
import secrets
import signal
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from fl_crypt.homomorphic.circuit import (
    MASK_AMPLITUDE,
    Circuit,
    PackedConvolution,
    get_logit_layout,
)
from fl_crypt.homomorphic.ckks import (
    POLYNOMIAL_DEGREE,
    SCALE,
    Ciphertext,
    CiphertextArithmetic,
    CkksScheme,
    EvaluationKeys,
    Plaintext,
    get_scheme,
    serialize_seal_object,
)
from fl_crypt.homomorphic.packing import (
    GRID_SIZE,
    IMAGINARY_UNIT,
    SLOT_COUNT,
    SLOTS_PER_PLANE,
    SLOTS_PER_PLANE_PAIR,
    SlotShift,
)
from fl_crypt.system import environment, progress
from fl_crypt.system.errors import InputError, RunError, describe_error
from fl_crypt.system.logs import logger
from fl_crypt.system.parallel import exit_with_parent, parallel_map

# The head's weights are encoded at a high scale, so that their rounding errors are far below
# MASK_AMPLITUDE.
_OUTPUT_SCALE = 2.0**42

_SLOT_STRIDES = (SLOTS_PER_PLANE_PAIR, GRID_SIZE, 1)  # for the axes of SlotShift
_GIANT_STEP_CANDIDATES = (1, 2, 4, 8, 16)  # in plane pairs

_COEFFICIENT_BYTES = 8  # per prime
_EVALUATION_KEY_BYTES = 0.3e9  # serialised, and as SEAL expands them
_WORKER_BYTES = 0.15e9  # one query's rotations, and the pages that a forked process copies

_worker_evaluator: "CircuitEvaluator"  # set in each worker process


class RotationCache(dict[SlotShift, Ciphertext]):
    """The rotations of a layer's input, each computed on first use from an adjacent one.

    Args:
        arithmetic: The operations under the client's keys.
        ciphertext: The layer's input. Its next plane is added as the imaginary part, as
            `generate_diagonals` expects.
        level: The level of `ciphertext`.
    """

    def __init__(
        self, arithmetic: CiphertextArithmetic, ciphertext: Ciphertext, level: int
    ) -> None:
        super().__init__()
        self._arithmetic = arithmetic
        imaginary_unit = arithmetic.scheme.encode(IMAGINARY_UNIT, level, scale=1.0)
        next_plane = arithmetic.rotate(ciphertext, SLOTS_PER_PLANE)
        imaginary_part = arithmetic.multiply_plain(next_plane, imaginary_unit)
        self[SlotShift(0, 0, 0)] = arithmetic.sum_inplace([imaginary_part, ciphertext])

    def __missing__(self, shift: SlotShift) -> Ciphertext:
        axis = next(index for index, offset in enumerate(shift) if offset)
        direction = 1 if shift[axis] > 0 else -1
        adjacent_offsets = list(shift)
        adjacent_offsets[axis] -= direction
        adjacent_rotation = self[SlotShift(*adjacent_offsets)]
        self[shift] = self._arithmetic.rotate(adjacent_rotation, direction * _SLOT_STRIDES[axis])
        return self[shift]


class EncodedConvolution:
    """A convolution whose diagonals are encoded once, for the baby-step giant-step algorithm.

    The baby steps rotate the input, and are shared through a `RotationCache`. The giant steps, all
    multiples of one offset, rotate the partial sum by Horner's rule.

    Args:
        scheme: The CKKS parameters.
        convolution: The diagonals and the bias.
        level: The level of the input.
        output_scale: The scale of the output.

    Raises:
        InputError: All weights are zero, or one is too large to encode.
    """

    def __init__(
        self,
        scheme: CkksScheme,
        convolution: PackedConvolution,
        level: int,
        output_scale: float = SCALE,
    ) -> None:
        pairs_per_giant_step = min(
            _GIANT_STEP_CANDIDATES, key=lambda candidate: _count_rotations(convolution, candidate)
        )
        self._giant_step_slots = pairs_per_giant_step * SLOTS_PER_PLANE_PAIR
        self._output_scale = output_scale

        weight_scale = scheme.get_rescaling_prime(level) * output_scale / SCALE**2
        self._terms_by_giant_step: dict[int, list[tuple[SlotShift, Plaintext]]] = defaultdict(list)
        for shift, diagonal in convolution.diagonals.items():
            giant_step, baby_step = divmod(shift.plane_pairs, pairs_per_giant_step)
            # The roll cancels the giant steps, and the division cancels `add_conjugate`'s doubling.
            weights = np.roll(diagonal, giant_step * self._giant_step_slots) / 2
            plaintext = scheme.encode(weights, level, weight_scale)
            if not plaintext.is_zero():  # SEAL rejects a multiplication by zero
                baby_shift = shift._replace(plane_pairs=baby_step)
                self._terms_by_giant_step[giant_step].append((baby_shift, plaintext))
        if not self._terms_by_giant_step:
            raise InputError("the homomorphic student has a layer whose weights are all zero")
        self._bias = scheme.encode(convolution.bias, level + 1, output_scale)

    def apply(self, arithmetic: CiphertextArithmetic, rotations: RotationCache) -> Ciphertext:
        """Return the convolution of `rotations`, whose scale is SCALE², at the next level."""
        total: Ciphertext = None
        for giant_step in range(max(self._terms_by_giant_step), -1, -1):
            for shift, diagonal in self._terms_by_giant_step[giant_step]:
                product = arithmetic.multiply_plain(rotations[shift], diagonal)
                total = product if total is None else arithmetic.sum_inplace([total, product])
            if giant_step:
                total = arithmetic.rotate(total, self._giant_step_slots)
        output = arithmetic.add_conjugate(total)
        arithmetic.seal_evaluator.rescale_to_next_inplace(output)
        output.scale = self._output_scale  # the two differ only by floating-point rounding
        arithmetic.seal_evaluator.add_plain_inplace(output, self._bias)
        return output


class CircuitEvaluator:
    """Evaluates `circuit` on the queries of the client that generated `keys`."""

    def __init__(self, circuit: Circuit, keys: EvaluationKeys) -> None:
        self._depth = circuit.depth
        self._scheme = get_scheme(circuit.depth)
        self._arithmetic = CiphertextArithmetic(self._scheme, keys)
        self._layers = []
        for level, layer in enumerate(circuit.layers):
            convolutions = [
                EncodedConvolution(self._scheme, convolution, level)
                for convolution in layer.convolutions
            ]
            self._layers.append((convolutions, layer.pooling_rotations))
        self._head = EncodedConvolution(self._scheme, circuit.head, self._depth - 1, _OUTPUT_SCALE)
        self._is_unused_slot = get_logit_layout(circuit.class_count).channel_indices.ravel() < 0

    def evaluate_query(self, query: bytes) -> bytes:
        """Return the encrypted logits of an encrypted image. Both are serialised ciphertexts.

        Raises:
            InputError: `query` is corrupt, or is not a fresh ciphertext at the input scale.
        """
        ciphertext = self._scheme.deserialize("Ciphertext", query)
        is_fresh = ciphertext.parms_id() == self._scheme.context.first_parms_id()
        if not is_fresh or ciphertext.size() != 2 or ciphertext.scale != SCALE**2:
            raise InputError("a query is not an image from `fl-crypt encrypt`")
        try:
            logits = self._compute_logits(ciphertext)
            self._mask_unused_slots(logits)
            return serialize_seal_object(logits)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"SEAL cannot evaluate a query: {describe_error(error)}") from None

    def _compute_logits(self, features: Ciphertext) -> Ciphertext:
        arithmetic = self._arithmetic
        for level, (convolutions, pooling_rotations) in enumerate(self._layers):
            rotations = RotationCache(arithmetic, features, level)
            features = arithmetic.sum_squares(
                convolution.apply(arithmetic, rotations) for convolution in convolutions
            )
            for offset in pooling_rotations:
                features = arithmetic.sum_inplace([arithmetic.rotate(features, offset), features])
        return self._head.apply(arithmetic, RotationCache(arithmetic, features, self._depth - 1))

    def _mask_unused_slots(self, logits: Ciphertext) -> None:
        """Add noise to the unused slots, which hold rounding errors times the last features."""
        uniform_noise = np.frombuffer(secrets.token_bytes(4 * SLOT_COUNT), np.int32) / 2**31
        mask = MASK_AMPLITUDE * uniform_noise * self._is_unused_slot
        plaintext = self._scheme.encode(mask, self._depth, logits.scale)
        self._arithmetic.seal_evaluator.add_plain_inplace(logits, plaintext)


def evaluate_queries(
    circuit: Circuit,
    keys: EvaluationKeys,
    queries: Iterable[bytes],
    query_count: int,
    max_process_count: int,
) -> Generator[bytes, None, None]:
    """Yield the encrypted logits of each query, in order.

    Args:
        circuit: The compiled student. Its memory is freed once it is encoded, unless the caller
            holds a reference.
        keys: The client's evaluation keys.
        queries: Serialised ciphertexts. Only a few are prefetched.
        query_count: The number of `queries`.
        max_process_count: The upper limit on processes, which available memory may lower. With 1,
            no process is forked.

    Raises:
        InputError: The available memory is too little for one process, or a query is invalid.
        RunError: A worker process was killed.
    """
    available_bytes = environment.get_available_memory()
    shared_bytes = _estimate_encoded_bytes(circuit) + _EVALUATION_KEY_BYTES
    memory_process_limit = int((available_bytes - shared_bytes) // _WORKER_BYTES)
    process_count = max(1, min(max_process_count, query_count, memory_process_limit))
    required_gigabytes = (shared_bytes + process_count * _WORKER_BYTES) / 1e9
    if memory_process_limit < 1:
        raise InputError(
            f"the homomorphic student needs {required_gigabytes:.1f} GB of memory, and"
            f" {available_bytes / 1e9:.1f} GB is available; free some memory, or train a student"
            " with smaller client.student.widths"
        )
    logger.info(
        "Evaluating %d encrypted queries needs %.1f GB of memory; processes: %d",
        query_count,
        required_gigabytes,
        process_count,
    )

    progress.get_reporter().start_task("Evaluating queries", query_count)
    evaluator = CircuitEvaluator(circuit, keys)
    del circuit  # frees the unencoded diagonals
    for encrypted_logits in _map_queries(evaluator, queries, process_count):
        progress.get_reporter().advance(1)
        yield encrypted_logits


def _count_rotations(convolution: PackedConvolution, pairs_per_giant_step: int) -> int:
    """Return the number of baby steps and giant steps that `convolution` needs."""
    shifts = convolution.diagonals.keys()
    baby_steps = {
        shift._replace(plane_pairs=shift.plane_pairs % pairs_per_giant_step) for shift in shifts
    }
    max_pair_shift = max((shift.plane_pairs for shift in shifts), default=0)
    return len(baby_steps) + max_pair_shift // pairs_per_giant_step


def _estimate_encoded_bytes(circuit: Circuit) -> int:
    """Return the memory that the encoded diagonals of a `CircuitEvaluator` occupy."""
    convolutions_by_level = [*(layer.convolutions for layer in circuit.layers), [circuit.head]]
    total_bytes = 0
    for level, convolutions in enumerate(convolutions_by_level):
        prime_count = circuit.depth + 1 - level
        diagonal_count = sum(len(convolution.diagonals) for convolution in convolutions)
        total_bytes += diagonal_count * prime_count * POLYNOMIAL_DEGREE * _COEFFICIENT_BYTES
    return total_bytes


def _map_queries(
    evaluator: CircuitEvaluator, queries: Iterable[bytes], process_count: int
) -> Iterator[bytes]:
    if process_count == 1:
        yield from map(evaluator.evaluate_query, queries)
        return
    try:
        with ProcessPoolExecutor(
            max_workers=process_count,
            mp_context=multiprocessing.get_context("fork"),
            initializer=_initialize_worker,
            initargs=(evaluator, os.getpid()),
        ) as executor:
            yield from parallel_map(
                executor, _evaluate_in_worker, queries, prefetch_count=2 * process_count - 1
            )
    except BrokenProcessPool:
        raise RunError(
            "a worker process was killed while evaluating queries, possibly for lack of memory"
        ) from None


def _initialize_worker(evaluator: CircuitEvaluator, parent_pid: int) -> None:
    global _worker_evaluator
    _worker_evaluator = evaluator
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent(parent_pid)


def _evaluate_in_worker(query: bytes) -> bytes:
    return _worker_evaluator.evaluate_query(query)
