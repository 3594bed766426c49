"""The command that inspects a dataset: `data`."""

from typing import TYPE_CHECKING, Any

import fl_crypt
from fl_crypt.cli.parser import (
    Subparsers,
    add_command,
    add_config_dir_argument,
    add_overrides_argument,
)

if TYPE_CHECKING:
    from fl_crypt.data.overview import Overview

_EXAMPLES = """\
examples:
  fl-crypt data data=folder data.path=scans -o sheet.png
  fl-crypt data data=table data.path=export/labels.csv partition=site
"""
_MAX_CLIENTS_PER_TABLE = 6  # so that a table fits the width of a terminal


def add_commands(subparsers: Subparsers) -> None:
    """Add `data`."""
    parser = add_command(
        subparsers,
        "data",
        handle_data,
        preloaded_modules=["fl_crypt.jobs.inspection", "fl_crypt.reporting.console"],
        epilog=_EXAMPLES,
    )
    add_overrides_argument(parser, "config overrides, as for run")
    parser.add_argument("-o", "--output", metavar="PNG", help="write a contact sheet of the images")
    add_config_dir_argument(parser)


def handle_data(**options: Any) -> None:
    """Show the images, classes and client shards that a run would use, without training."""
    from fl_crypt.system import console

    with console.show_progress():
        overview = fl_crypt.inspect_data(**options)
    print(*overview.format_summary(), "", sep="\n")
    _print_count_tables(overview)
    if "output" in options:
        print(f"The contact sheet shows private images: {options['output']}")


def _print_count_tables(overview: "Overview") -> None:
    """Print the image counts by class, by client, and by class and client."""
    import numpy as np

    from fl_crypt.reporting.console import print_table

    split_names = list(overview.counts)
    counts = np.array(list(overview.counts.values()))  # indexed by split, client and class
    train_counts = counts[0]

    class_rows = [
        [class_name, *counts[:, :, index].sum(axis=1)]
        for index, class_name in enumerate(overview.classes)
    ]
    print_table(["class", *split_names], class_rows)

    client_rows = [
        [client_name, *counts[:, index].sum(axis=1), np.count_nonzero(train_counts[index])]
        for index, client_name in enumerate(overview.clients)
    ]
    print_table(["client", *split_names, "classes trained on"], client_rows)

    for start in range(0, len(overview.clients), _MAX_CLIENTS_PER_TABLE):
        client_slice = slice(start, start + _MAX_CLIENTS_PER_TABLE)
        rows = [
            [class_name, *train_counts[client_slice, index]]
            for index, class_name in enumerate(overview.classes)
        ]
        print_table(["training images", *overview.clients[client_slice]], rows)
