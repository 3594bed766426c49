"""Dataset readers: directories, label tables, Hugging Face datasets and arrays."""
