"""Drawing a contact sheet: a grid of thumbnails from each class and split."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.system import files

_MAX_CLASS_COUNT = 100
_MAX_CLASS_NAME_LENGTH = 24
_COLUMN_COUNT_BY_SPLIT = {"train": 6, "test": 3, "validation": 3}

# Sizes in pixels.
_THUMBNAIL_SIZE = 112
_GAP = 4
_MARGIN = 12
_CAPTION_HEIGHT = 22
_FONT_SIZE = 13
_COLUMN_WIDTH = _THUMBNAIL_SIZE + _GAP
_ROW_HEIGHT = _COLUMN_WIDTH + _CAPTION_HEIGHT


def write_contact_sheet(path: Path, shards: list[Dataset], input_size: int) -> None:
    """Write an image with a row of thumbnails for each class, and a block of columns per split.

    Args:
        path: The new file, which only its owner can read. Its suffix selects the format.
        shards: The clients' data. Each row takes its images from the clients in rotation.
        input_size: The model's input size. The thumbnails have that resolution.
    """
    first_shard = shards[0]
    class_names = first_shard.classes[:_MAX_CLASS_COUNT]
    block_widths = {
        split_name: _COLUMN_COUNT_BY_SPLIT[split_name] * _COLUMN_WIDTH + _MARGIN
        for split_name in first_shard.splits
    }
    width = sum(block_widths.values()) + _MARGIN - _GAP
    height = len(class_names) * _ROW_HEIGHT + 2 * _MARGIN
    sheet = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(sheet)
    font = _load_font()

    left = _MARGIN
    for split_name, block_width in block_widths.items():
        title = first_shard.scored_split if split_name == "test" else split_name
        splits = [shard.splits[split_name] for shard in shards]
        for label, class_name in enumerate(class_names):
            top = _MARGIN + label * _ROW_HEIGHT
            class_splits = [split.select(np.flatnonzero(split.labels == label)) for split in splits]
            image_count = sum(map(len, class_splits))
            caption = f"{class_name[:_MAX_CLASS_NAME_LENGTH]}: {image_count:,} {title}"
            draw.text((left, top + 3), caption, "black", font)
            images = _read_round_robin(class_splits, _COLUMN_COUNT_BY_SPLIT[split_name])
            for column, pixels in enumerate(images):
                corner = (left + column * _COLUMN_WIDTH, top + _CAPTION_HEIGHT)
                sheet.paste(_create_thumbnail(pixels, input_size), corner)
        left += block_width

    with files.write_atomically(path, private=True, replace=False) as partial_path:
        sheet.save(partial_path, Image.registered_extensions()[path.suffix.lower()])


def _read_round_robin(splits: list[Split], max_count: int) -> list[np.ndarray]:
    """Return up to `max_count` images: the first of every split, then the second, and so on."""
    candidates = [
        (split, index) for index in range(max_count) for split in splits if index < len(split)
    ]
    return [split.store[split.rows[index]] for split, index in candidates[:max_count]]


def _create_thumbnail(pixels: np.ndarray, input_size: int) -> Image.Image:
    model_input = Image.fromarray(pixels).resize((input_size, input_size))
    # Upscaling must not add smoothness that the model's input lacks.
    is_upscaled = input_size < _THUMBNAIL_SIZE
    resampling = Image.Resampling.NEAREST if is_upscaled else Image.Resampling.BOX
    return model_input.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), resampling)


def _load_font() -> ImageFont.FreeTypeFont:
    """Return matplotlib's font. Pillow's default font has no accented letters."""
    import matplotlib

    font_path = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(font_path, _FONT_SIZE)
