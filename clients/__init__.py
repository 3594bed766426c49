"""The client side: the ClientApp, its request handlers, and the client modes."""

import fl_crypt  # noqa: F401  (disables telemetry before Flower is imported)
