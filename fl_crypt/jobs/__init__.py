"""Composing a config from Hydra overrides, and executing the run or sweep that it describes."""
