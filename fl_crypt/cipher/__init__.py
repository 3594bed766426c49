"""Block-wise (perceptual) encryption of ViTs and images.

It provides little confidentiality: see docs/reference/security.md.
"""
