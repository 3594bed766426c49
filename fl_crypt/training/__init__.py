"""The training and evaluation loops, with their batching, losses and caches."""
