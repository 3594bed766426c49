"""The stored state of runs and sweeps: their directories, results, checkpoints and migrations."""
