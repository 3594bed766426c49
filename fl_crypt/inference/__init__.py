"""Using a finished run's unencrypted model: classification, evaluation and export."""
