"""The `data` command: load a config's data as its run would, without training."""

from collections.abc import Sequence
from pathlib import Path

from fl_crypt.config.paths import get_image_directory
from fl_crypt.config.schema import DataConfig
from fl_crypt.data.contact_sheet import write_contact_sheet
from fl_crypt.data.overview import Overview
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.jobs.defaults import get_model_input_size
from fl_crypt.system.errors import InputError
from fl_crypt.system.files import validate_new_file


def inspect_data(
    overrides: Sequence[str] = (),
    *,
    output: str | Path | None = None,
    config_dir: str | Path | None = None,
) -> Overview:
    """Count the images that a run with these overrides would use. This is `fl-crypt data`.

    Args:
        overrides: Settings as for `run`.
        output: A new .png or .jpg file, which gets a contact sheet of some of the images.
        config_dir: A directory with config files and classes of your own.
    """
    sheet_path = Path(output).expanduser() if output else None
    if sheet_path:
        if sheet_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise InputError(f"the contact sheet {sheet_path} must end in .png or .jpg")
        validate_new_file(sheet_path)
    config = compose_config(overrides, config_dir)
    if sheet_path:
        _validate_outside_data(sheet_path, config.data)
    shards = load_shards(config)
    if sheet_path:
        write_contact_sheet(sheet_path, shards, get_model_input_size(config.model))
    return Overview.from_shards(config, shards)


def _validate_outside_data(path: Path, data: DataConfig) -> None:
    image_directory = get_image_directory(data)
    if image_directory and path.resolve().is_relative_to(image_directory):
        raise InputError(
            f"{path} would be read as one of the images; write it outside {image_directory}"
        )
