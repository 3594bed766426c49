"""Attacks on a trained run: evasion, model extraction, key recovery and membership inference."""
