"""The validated, immutable settings of a run, and the classes that they name."""
