"""Small datasets of 16-bit PNG files, which declare no bit depth."""

from image_files import CLASSES, create_pixels, write_file


def write_16_bit_dataset(root, max_values):
    """Write one training image for each of `max_values`, in two classes, and one test image."""
    for index, max_value in enumerate(max_values):
        class_name = CLASSES[2 * index // len(max_values)]
        write_file(root / f"train/{class_name}/{index:02}.png", create_pixels(index, max_value))
    write_file(root / f"test/{CLASSES[1]}/0.png", create_pixels(99, max_values[0]))
    return root
