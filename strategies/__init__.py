"""The server side: the ServerApp, the round loop, the strategies and the post-training hooks."""

import fl_crypt  # noqa: F401  (disables telemetry before Flower is imported)
