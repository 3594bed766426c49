"""The cache of shared tensors in a process that serves several clients."""

import gc
import weakref

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from clients.key_delivery import _open_shared_tensors
from fl_crypt.keys.sealed_model import seal_model
from fl_crypt.keys.sealing import SealedFile
from fl_crypt.models.device import select_inference_hardware
from fl_crypt.system.errors import InputError


class FakeModelCache:
    def __init__(self):
        self.hardware = select_inference_hardware("cpu")


def create_shared_file(value):
    """Return a sealed file with one tensor, and its content key."""
    identity = X25519PrivateKey.generate()
    shared_file = seal_model({"weight": torch.tensor([value])}, "{}", identity.public_key(), "body")
    return shared_file, SealedFile(shared_file, "body").unwrap_content_key(identity)


def test_open_shared_tensors_decrypts_once():
    model_cache = FakeModelCache()
    shared_file, content_key = create_shared_file(1.0)

    tensors = _open_shared_tensors(model_cache, shared_file, content_key)

    assert _open_shared_tensors(model_cache, shared_file, content_key) is tensors


def test_open_shared_tensors_needs_content_key_despite_cache():
    model_cache = FakeModelCache()
    shared_file, content_key = create_shared_file(1.0)
    other_file, other_key = create_shared_file(2.0)
    _open_shared_tensors(model_cache, shared_file, content_key)

    with pytest.raises(InputError, match="damaged"):
        _open_shared_tensors(model_cache, shared_file, other_key)
    assert _open_shared_tensors(model_cache, other_file, other_key)["weight"].item() == 2.0


def test_shared_tensors_are_freed_with_model_cache():
    model_cache = FakeModelCache()
    tensor_ref = weakref.ref(_open_shared_tensors(model_cache, *create_shared_file(1.0))["weight"])
    assert tensor_ref() is not None

    del model_cache
    gc.collect()

    assert tensor_ref() is None
