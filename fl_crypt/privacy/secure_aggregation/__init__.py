"""Secure aggregation (Bonawitz et al.): the client, masking and fixed-point encoding."""
