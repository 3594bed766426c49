"""The messages between the server and the clients. Each side validates what it receives.

This package does not import torch, so a client answers its first messages without loading it.
"""
