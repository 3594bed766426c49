"""Secure aggregation, which hides updates from the server, and differential privacy by DP-SGD."""
