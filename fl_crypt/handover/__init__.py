"""Deploying an encrypted model: sealed export, encrypted queries, predictions and key rotation.

The owner exports a model, the client encrypts images, and the provider predicts. Each step handles
block-wise encryption itself, and delegates CKKS to `fl_crypt.homomorphic`.
"""
