"""CKKS primitives from Microsoft SEAL: parameters, keys, serialisation and arithmetic."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fl_crypt.homomorphic.packing import ROTATION_STEPS, SLOT_COUNT
from fl_crypt.system import extras
from fl_crypt.system.errors import InputError, describe_error

# SEAL's classes have no type stubs.
Ciphertext = Any
Plaintext = Any

POLYNOMIAL_DEGREE = 2 * SLOT_COUNT
# A layer's input is a square, at SCALE². Multiplying it by the weights and rescaling by one prime
# gives an output at SCALE.
SCALE = 2.0**28

_PRIME_BITS = 54  # eight such primes fit the 438 bits that SEAL allows at this degree
_CONJUGATION_STEP = 0  # the rotation step that SEAL interprets as complex conjugation


class EvaluationKeys(NamedTuple):
    """The serialised keys with which a provider multiplies and rotates. They cannot decrypt."""

    relinearization_keys: bytes
    galois_keys: bytes


class CkksScheme:
    """The CKKS parameters for a network of `depth` linear layers, at 128-bit security.

    A fresh ciphertext is at level 0, and each rescaling increases its level by one.

    Raises:
        InputError: The coefficient modulus for `depth` is too large for 128-bit security.
    """

    def __init__(self, depth: int) -> None:
        seal = import_sealapi()
        # One prime per layer, one that holds the result, and one for key switching.
        prime_bits = [_PRIME_BITS] * (depth + 2)
        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
        parameters.set_poly_modulus_degree(POLYNOMIAL_DEGREE)
        parameters.set_coeff_modulus(seal.CoeffModulus.Create(POLYNOMIAL_DEGREE, prime_bits))

        self.seal = seal
        self.context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
        if not self.context.parameters_set():
            raise InputError(f"SEAL has no CKKS parameters for depth={depth} at 128-bit security")
        self.encoder = seal.CKKSEncoder(self.context)
        self._context_by_level = [self.context.first_context_data()]
        for _ in range(depth):
            self._context_by_level.append(self._context_by_level[-1].next_context_data())

    def get_rescaling_prime(self, level: int) -> int:
        """Return the prime by which rescaling divides a ciphertext at `level`."""
        return int(self._context_by_level[level].parms().coeff_modulus()[-1].value())

    def encode(self, slots: np.ndarray, level: int, scale: float) -> Plaintext:
        """Encode a slot vector as a plaintext.

        Args:
            slots: One real or complex value per slot.
            level: The level of the ciphertexts that the plaintext is combined with.
            scale: The fixed-point scaling factor.

        Raises:
            InputError: A value is not finite, or does not fit the modulus at this `scale`.
        """
        plaintext = self.seal.Plaintext()
        parameters_id = self._context_by_level[level].parms_id()
        if np.isfinite(slots).all():
            with suppress(ValueError):  # SEAL's error for values that exceed the modulus
                self.encoder.encode(slots.ravel().tolist(), parameters_id, scale, plaintext)
                return plaintext
        raise InputError(
            "the homomorphic student has values too large for CKKS; train it with a lower"
            " client.student.lr"
        )

    def deserialize(
        self, class_name: str, data: bytes, temporary_directory: Path | None = None
    ) -> Any:
        """Return the SEAL object in `data`.

        Args:
            class_name: The object's class in SEAL, such as "Ciphertext".
            data: The output of `serialize_seal_object`.
            temporary_directory: As for `serialize_seal_object`.

        Raises:
            InputError: `data` is corrupt, or does not match the scheme's parameters.
        """
        seal_object = getattr(self.seal, class_name)()
        with tempfile.NamedTemporaryFile(dir=temporary_directory) as file:
            Path(file.name).write_bytes(data)
            try:
                seal_object.load(self.context, file.name)
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"SEAL cannot read a {class_name}: {describe_error(error)}"
                ) from None
        return seal_object


class CkksSecretKey:
    """A client's secret key, with the operations that need it.

    Args:
        scheme: The CKKS parameters.
        seal_key: An existing SEAL `SecretKey`. None generates a new one.
    """

    def __init__(self, scheme: CkksScheme, seal_key: Any = None) -> None:
        seal = scheme.seal
        self._scheme = scheme
        if seal_key is None:
            self._key_generator = seal.KeyGenerator(scheme.context)
        else:
            self._key_generator = seal.KeyGenerator(scheme.context, seal_key)
        self.seal_key = self._key_generator.secret_key()
        self._encryptor = seal.Encryptor(scheme.context, self.seal_key)
        self._decryptor = seal.Decryptor(scheme.context, self.seal_key)

    def generate_evaluation_keys(self) -> EvaluationKeys:
        """Generate the keys for relinearisation, conjugation and all `ROTATION_STEPS`."""
        # The bindings read a list of positive numbers as Galois elements, and any other as steps.
        galois_keys = self._key_generator.create_galois_keys([*ROTATION_STEPS, _CONJUGATION_STEP])
        relinearization_keys = self._key_generator.create_relin_keys()
        return EvaluationKeys(
            serialize_seal_object(relinearization_keys), serialize_seal_object(galois_keys)
        )

    def encrypt(self, slots: np.ndarray) -> bytes:
        """Return a serialised ciphertext of `slots`, at level 0 and at a layer's input scale."""
        plaintext = self._scheme.encode(slots, level=0, scale=SCALE**2)
        return serialize_seal_object(self._encryptor.encrypt_symmetric(plaintext))

    def decrypt(self, ciphertext: bytes) -> np.ndarray:
        """Return the real part of every slot of a serialised ciphertext."""
        plaintext = self._scheme.seal.Plaintext()
        try:
            self._decryptor.decrypt(self._scheme.deserialize("Ciphertext", ciphertext), plaintext)
            return np.array(self._scheme.encoder.decode_double(plaintext))
        except (ValueError, RuntimeError) as error:
            raise InputError(f"SEAL cannot decrypt a prediction: {describe_error(error)}") from None


class CiphertextArithmetic:
    """Operations on the ciphertexts of one client. They need `keys`, and no secret key."""

    def __init__(self, scheme: CkksScheme, keys: EvaluationKeys) -> None:
        self.scheme = scheme
        self.seal_evaluator = scheme.seal.Evaluator(scheme.context)
        self._relinearization_keys = scheme.deserialize("RelinKeys", keys.relinearization_keys)
        self._galois_keys = scheme.deserialize("GaloisKeys", keys.galois_keys)

    def rotate(self, ciphertext: Ciphertext, offset: int) -> Ciphertext:
        """Rotate left by `offset` slots, repeating the largest step with a key that divides it."""
        divisors = [step for step in ROTATION_STEPS if offset % step == 0 and step * offset > 0]
        step = max(divisors, key=abs)
        for _ in range(offset // step):
            ciphertext = self._call_with_output(
                self.seal_evaluator.rotate_vector, ciphertext, step, self._galois_keys
            )
        return ciphertext

    def multiply_plain(self, ciphertext: Ciphertext, plaintext: Plaintext) -> Ciphertext:
        """Return the slot-wise product, without rescaling."""
        return self._call_with_output(self.seal_evaluator.multiply_plain, ciphertext, plaintext)

    def sum_inplace(self, terms: Iterable[Ciphertext]) -> Ciphertext:
        """Add the other `terms` to the first, and return it."""
        remaining_terms = iter(terms)
        total = next(remaining_terms)
        for term in remaining_terms:
            self.seal_evaluator.add_inplace(total, term)
        return total

    def add_conjugate(self, ciphertext: Ciphertext) -> Ciphertext:
        """Return the sum with the complex conjugate, which is twice the real part."""
        conjugate = self._call_with_output(
            self.seal_evaluator.complex_conjugate, ciphertext, self._galois_keys
        )
        return self.sum_inplace([conjugate, ciphertext])

    def sum_squares(self, ciphertexts: Iterable[Ciphertext]) -> Ciphertext:
        """Return the sum of the squares. Only the sum is relinearised."""
        total = self.sum_inplace(
            self._call_with_output(self.seal_evaluator.square, ciphertext)
            for ciphertext in ciphertexts
        )
        return self._call_with_output(
            self.seal_evaluator.relinearize, total, self._relinearization_keys
        )

    def _call_with_output(self, operation: Callable[..., None], *arguments: object) -> Ciphertext:
        """Call a SEAL `operation` whose last parameter is its output, and return that output."""
        output = self.scheme.seal.Ciphertext()
        operation(*arguments, output)
        return output


def import_sealapi() -> Any:
    """Import SEAL's bindings, or raise InputError if the `blind` extra is not installed."""
    extras.require_extra("blind", "homomorphic inference")
    return import_module("tenseal.sealapi")


@cache
def get_scheme(depth: int) -> CkksScheme:
    """Return the shared scheme for a network of `depth` linear layers."""
    return CkksScheme(depth)


def serialize_seal_object(seal_object: Any, temporary_directory: Path | None = None) -> bytes:
    """Return a SEAL key or ciphertext as bytes.

    Args:
        seal_object: The object to serialise.
        temporary_directory: The directory of the temporary file that the bindings need. None is
            the system's; pass a private directory for a secret key.
    """
    with tempfile.NamedTemporaryFile(dir=temporary_directory) as file:
        seal_object.save(file.name)
        return Path(file.name).read_bytes()
