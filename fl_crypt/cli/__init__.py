"""The `fl-crypt` command line.

Each command is a handler function that takes the parsed options as keyword arguments. Its
docstring is the command's help text. These modules import no large library at the top level, so
that `--help` is instant.
"""
