"""The owner's step: sealing the student to a provider, and its public parameters to a client."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from fl_crypt.data.images.legacy import get_inference_reader_version
from fl_crypt.homomorphic.file_formats import (
    MODEL_KIND,
    PUBLIC_PARAMETERS_KIND,
    ModelRecord,
    PublicParameters,
    compute_model_id,
)
from fl_crypt.homomorphic.student import HOMOMORPHIC_STAGE, HomomorphicStudent
from fl_crypt.keys import sealed_model
from fl_crypt.keys.sealing import write_frames
from fl_crypt.models.preprocessing import InputSpec
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.system.errors import InputError


def export_student(
    run: TrainedRun,
    model_path: Path,
    parameters_path: Path,
    provider_key: X25519PublicKey,
    client_key: X25519PublicKey,
) -> str:
    """Write the two sealed files of a run's homomorphic student.

    Args:
        run: A finished run with `client=blind`.
        model_path: The new file for the weights.
        parameters_path: The new file for the `PublicParameters`.
        provider_key: The public key to which the weights are sealed.
        client_key: The public key to which the parameters are sealed.

    Returns:
        The model's fingerprint.

    Raises:
        InputError: The run has no homomorphic student.
    """
    if HOMOMORPHIC_STAGE not in run.models:
        raise InputError(
            f"{run.directory.path} has no homomorphic student; train one with client=blind"
        )
    classifier = run.mode.classifier(HOMOMORPHIC_STAGE, run.models, run.hardware).cpu()
    student = classifier.network
    assert isinstance(student, HomomorphicStudent)

    description = {
        "task": run.task.model_dump(),
        "rules": get_inference_reader_version(run.config.data),
    }
    serialized_weights = sealed_model.serialize_tensors(student.state_dict())
    model_id = compute_model_id(serialized_weights)
    parameters = PublicParameters(
        model=model_id,
        depth=student.depth,
        classes=run.task.classes,
        input=InputSpec.from_description(classifier.preprocess, classifier.patch_size, description),
        logit_limit=student.logit_limit,
    )
    model_record = ModelRecord(widths=student.widths, classes=len(parameters.classes))

    parameter_frames = [parameters.to_frame()]
    model_frames = [model_record.to_frame(), serialized_weights]
    write_frames(parameters_path, parameter_frames, client_key, PUBLIC_PARAMETERS_KIND, model_id)
    write_frames(model_path, model_frames, provider_key, MODEL_KIND, model_id)
    return model_id
