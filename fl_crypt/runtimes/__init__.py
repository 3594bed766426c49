"""Runtimes: the transports between the ServerApp and the ClientApp, which are the same in all."""

LOOPBACK = "127.0.0.1"
