"""The commands that deploy a model and manage keys.

They are `identity`, `export`, `encrypt`, `predict`, `decrypt` and `rotate`.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fl_crypt
from fl_crypt.cli.parser import (
    Subparsers,
    add_command,
    add_device_argument,
    add_images_argument,
    add_pixel_range_argument,
    add_run_argument,
)


def add_commands(subparsers: Subparsers) -> None:
    """Add `identity`, `export`, `encrypt`, `predict`, `decrypt` and `rotate`."""
    _add_identity_command(subparsers)
    _add_export_command(subparsers)
    _add_encrypt_command(subparsers)
    _add_predict_command(subparsers)
    _add_decrypt_command(subparsers)
    _add_rotate_command(subparsers)


def handle_identity(**options: Any) -> None:
    """Print your public key, generating a key pair if you have none."""
    print(fl_crypt.identity(**options))


def handle_export(**options: Any) -> None:
    """Write a model for timm or ONNX Runtime, or seal it to a provider and its key to a client."""
    fingerprint = fl_crypt.export(**options)
    output_directory = Path(options["output"])
    if "to" not in options:
        print(f"The model is in {output_directory}; its README.md says how to load it.")
        print("These weights are not sealed: anyone who has them can run and inspect the model.")
        return
    location = f"in {output_directory}: model.sealed is the provider's, key.sealed the client's."
    if options.get("model") == "blind":
        print(f"Model {fingerprint}, {location}")
        print("The provider gets the student's weights, and will see no image.")
    else:
        print(f"Key {fingerprint}, {location}")
        print("Whoever opens this model and its queries can recover the images.")


def handle_encrypt(**options: Any) -> None:
    """Encrypt image files into sealed queries for a provider."""
    from fl_crypt.system import console

    with console.show_progress():
        image_count = fl_crypt.encrypt(**options)
    print(f"{image_count} images are in {options['output']}")


def handle_predict(**options: Any) -> None:
    """Classify sealed queries with an exported model."""
    _run_prediction_step(fl_crypt.predict, options)


def handle_decrypt(**options: Any) -> None:
    """Convert a provider's predictions to each file's name and class."""
    _run_prediction_step(fl_crypt.decrypt, options)


def handle_rotate(**options: Any) -> None:
    """Replace the key of one client of a run, or of all, without retraining."""
    for client_id, key_id in fl_crypt.rotate(**options).items():
        print(f"Client {client_id} has key {key_id}")


def _run_prediction_step(step: Callable[..., Any], options: dict[str, Any]) -> None:
    """Call `step`, and print its predictions as CSV unless it wrote them to `--output`."""
    from fl_crypt.handover.predictions import write_predictions
    from fl_crypt.system import console

    with console.show_progress():
        predictions = step(**options)
    if not options.get("output"):
        write_predictions(sys.stdout.buffer, predictions)


def _add_identity_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "identity", handle_identity, preloaded_modules=["fl_crypt.keys.keystore"]
    )
    _add_keystore_argument(parser)
    parser.add_argument(
        "--party", metavar="NAME", help="the identity's subdirectory in the keystore (default: me)"
    )


def _add_export_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "export", handle_export, preloaded_modules=["fl_crypt.inference.export"]
    )
    parser.add_argument("source", metavar="SOURCE", help="a run's directory, or a timm checkpoint")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--plain", action="store_true", help="write an unsealed timm checkpoint")
    parser.add_argument("--onnx", action="store_true", help="write an unsealed model.onnx")
    parser.add_argument("--to", metavar="PUBLIC_KEY", help="seal the model to this provider")
    parser.add_argument(
        "--key-to",
        metavar="PUBLIC_KEY",
        help="seal the key to this client (default: the run's --client, or you)",
    )
    parser.add_argument(
        "--client", metavar="N|SITE", help="for a run: the client whose model is exported"
    )
    parser.add_argument(
        "--model",
        choices=["vit", "ensemble", "student", "blind"],
        help="for a run: the model to export (default: vit)",
    )
    parser.add_argument(
        "--kind",
        choices=["orthogonal", "permutation"],
        help="for a checkpoint: the kind of the new key (default: orthogonal)",
    )
    _add_keystore_argument(parser, default_text="the run's, or the user's")


def _add_encrypt_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "encrypt", handle_encrypt, preloaded_modules=["fl_crypt.handover.queries"]
    )
    add_images_argument(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the new query file")
    parser.add_argument("--key", required=True, metavar="FILE", help="an export's key.sealed")
    parser.add_argument(
        "--to",
        required=True,
        metavar="PUBLIC_KEY",
        help="the provider's public key, or a file that contains it",
    )
    parser.add_argument(
        "--send-keys",
        action="store_true",
        help="for a homomorphic student: send the evaluation keys again",
    )
    add_pixel_range_argument(parser)
    _add_keystore_argument(parser)


def _add_predict_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "predict", handle_predict, preloaded_modules=["fl_crypt.handover.predict"]
    )
    parser.add_argument("model", metavar="MODEL", help="an export's model.sealed")
    parser.add_argument("queries", metavar="QUERIES", help="a file from `fl-crypt encrypt`")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a new CSV file (default: standard output), or for a homomorphic student, the sealed"
        " predictions",
    )
    add_device_argument(parser)
    _add_keystore_argument(parser)


def _add_decrypt_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "decrypt", handle_decrypt, preloaded_modules=["fl_crypt.handover.predict"]
    )
    parser.add_argument("answers", metavar="PREDICTIONS", help="a file from `fl-crypt predict`")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a new CSV file (default: standard output)"
    )
    _add_keystore_argument(parser)


def _add_rotate_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "rotate", handle_rotate, preloaded_modules=["fl_crypt.handover.key_rotation"]
    )
    add_run_argument(parser)
    parser.add_argument(
        "--client", metavar="N|SITE", help="a client's id, or its site's name (default: all)"
    )
    _add_keystore_argument(parser, default_text="the run's")


def _add_keystore_argument(parser: ArgumentParser, default_text: str = "the user's") -> None:
    parser.add_argument(
        "--keystore", metavar="DIR", help=f"the keystore's directory (default: {default_text})"
    )
