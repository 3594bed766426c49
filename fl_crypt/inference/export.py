"""Exporting a model: unsealed for timm or ONNX Runtime, or sealed to a provider."""

from pathlib import Path

from fl_crypt.inference.model import InferenceModel, load_finished_run
from fl_crypt.models.factory import save_model
from fl_crypt.modes import VIT
from fl_crypt.runs.privacy_record import export_model_privacy
from fl_crypt.system import extras, files
from fl_crypt.system.errors import InputError
from fl_crypt.system.process_state import restore_process_state


@restore_process_state()
def export(
    source: str | Path,
    output: str | Path,
    *,
    plain: bool = False,
    onnx: bool = False,
    to: str | Path | None = None,
    key_to: str | Path | None = None,
    client: int | str | None = None,
    model: str = VIT,
    kind: str | None = None,
    keystore: str | Path | None = None,
) -> str:
    """Write a model to a directory: unsealed with `plain` or `onnx`, or sealed with `to`.

    Args:
        source: A finished run's directory. A sealed export also takes a timm checkpoint.
        output: The directory to write. An unsealed export needs a new or empty one.
        plain: Write the ViT so that timm loads it as `local-dir:OUTPUT`, with a model card.
        onnx: Write `model.onnx`, with a model card. It needs the `onnx` extra.
        to: A provider's public key, or a file that contains it. `model.sealed`, the encrypted
            model, is for the provider, and `key.sealed` is for a client.
        key_to: The public key of that client. By default it is that of the run's `client`, or your
            own.
        client: The id or site name of the client whose personalised model, or whose key, is used.
        model: `vit`, or for a run that has them, `ensemble`, `student` or `blind`.
        kind: The kind of a checkpoint's new key: `orthogonal` or `permutation`.
        keystore: The directory of your keys. None is the run's keystore, or the default one.

    Returns:
        For an unsealed export, the directory's absolute path. For a sealed one, the fingerprint of
        the key, or of the homomorphic student, whose key the client generates later.

    Raises:
        InputError: The options select neither or both of a sealed and an unsealed export, or the
            output exists.
    """
    if plain or onnx:
        sealing_options = {"--to": to, "--key-to": key_to, "--kind": kind, "--keystore": keystore}
        for flag, value in sealing_options.items():
            if value:
                raise InputError(
                    f"{flag} is for a sealed export, and cannot be combined with --plain or --onnx"
                )
        output_directory = Path(output).expanduser().absolute()
        _export_unsealed(source, output_directory, model, client, for_timm=plain, for_onnx=onnx)
        return str(output_directory)
    if not to:
        raise InputError(
            "choose an export format: --plain for timm, --onnx for ONNX Runtime, or --to PUBLIC_KEY"
            " for a model that is sealed to a provider"
        )

    # Each kind of export imports only its own dependencies.
    from fl_crypt.handover.export import export_sealed

    return export_sealed(
        source,
        output,
        to=to,
        key_to=key_to,
        client=client,
        model=model,
        kind=kind,
        keystore=keystore,
    )


def _export_unsealed(
    run_dir: str | Path,
    output_directory: Path,
    stage: str,
    client: int | str | None,
    *,
    for_timm: bool,
    for_onnx: bool,
) -> None:
    from fl_crypt.inference.model_card import render_model_card
    from fl_crypt.inference.onnx_export import export_onnx

    if for_onnx:
        extras.require_extra("onnx", "an ONNX export")
    run = load_finished_run(run_dir, stage)
    if for_timm and stage != VIT:
        raise InputError(
            f"timm has no architecture for --model {stage}; export it with --onnx instead of"
            " --plain"
        )
    with files.write_directory_atomically(output_directory) as temporary_directory:
        temporary_directory.chmod(0o700)  # the same as the run's own unencrypted model
        model = InferenceModel.load(run, stage, client, "cpu")
        if for_timm:
            save_model(model.models[VIT], run.task.classes, temporary_directory)
            export_model_privacy(run.config, run.results, temporary_directory)
        if for_onnx:
            export_onnx(model, temporary_directory)
        model_card = render_model_card(model, for_timm=for_timm, for_onnx=for_onnx)
        files.write_bytes(temporary_directory / "README.md", model_card.encode())
