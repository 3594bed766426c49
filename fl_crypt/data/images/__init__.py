"""Discovery and decoding of image files."""
