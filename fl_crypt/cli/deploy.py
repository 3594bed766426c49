"""The commands that deploy a federation: `server` and `site`."""

import math
from collections.abc import Sequence
from pathlib import Path

from fl_crypt.cli.parser import Subparsers, add_command
from fl_crypt.system.errors import InputError

_SERVICES_MODULE = "fl_crypt.runtimes.deployment.services"
_SITE_PATH_KEYS = ("data-path", "keystore", "model-path", "code-dir")


def add_commands(subparsers: Subparsers) -> None:
    """Add `server` and `site`."""
    _add_server_command(subparsers)
    _add_site_command(subparsers)


def handle_server(
    directory: str, address: str, sites: int | None = None, simulation: bool = False
) -> None:
    """Start a federation's server, which accepts runs only with its token."""
    from fl_crypt.runtimes.deployment import services

    services.run_server(Path(directory), address, None if simulation else sites)


def handle_site(invitation: str, allow: Sequence[str] = (), **options: str | float | bool) -> None:
    """Start a site, which executes only the installed fl-crypt and the classes that it allows."""
    from fl_crypt.runtimes.deployment import services
    from fl_crypt.runtimes.deployment.credentials import SiteCredentials

    node_config = {name.replace("_", "-"): value for name, value in options.items()}
    node_config["allow"] = ",".join(allow)
    for key in _SITE_PATH_KEYS:
        if key in node_config:
            path = Path(str(node_config[key])).expanduser().absolute()
            if key != "keystore" and not path.exists():  # a keystore is created on first use
                raise InputError(f"--{key} {path} does not exist")
            node_config[key] = str(path)
    max_epsilon = node_config.get("max-epsilon")
    if max_epsilon is not None and not 0 < float(max_epsilon) < math.inf:
        raise InputError(f"--max-epsilon must be a number above 0, not {max_epsilon}")
    services.run_site(SiteCredentials.read(Path(invitation).expanduser()), node_config)


def _add_server_command(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "server", handle_server, preloaded_modules=[_SERVICES_MODULE])
    parser.add_argument("directory", metavar="DIR", help="where the credentials are stored")
    parser.add_argument(
        "--address", required=True, metavar="HOST:PORT", help="the address that sites connect to"
    )
    client_options = parser.add_mutually_exclusive_group(required=True)
    client_options.add_argument(
        "--sites", type=int, metavar="N", help="the number of sites to issue credentials for"
    )
    client_options.add_argument(
        "--simulation", action="store_true", help="simulate the clients on Ray"
    )


def _add_site_command(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "site", handle_site, preloaded_modules=[_SERVICES_MODULE])
    parser.add_argument(
        "invitation", metavar="INVITATION", help="the site's credentials file, from the server"
    )
    parser.add_argument("--data-path", metavar="PATH", help="the site's images")
    parser.add_argument(
        "--keystore", metavar="DIR", help="the site's keystore (default: the user's)"
    )
    parser.add_argument(
        "--model-path", metavar="DIR", help="the site's copy of a run's local-dir: model"
    )
    parser.add_argument("--code-dir", metavar="DIR", help="the directory of the allowed classes")
    parser.add_argument(
        "--allow",
        action="append",
        metavar="NAME",
        help="add a class, a model or a Hugging Face dataset to the allow list",
    )
    parser.add_argument(
        "--require-secure", action="store_true", help="reject runs without secure aggregation"
    )
    parser.add_argument(
        "--max-epsilon",
        type=float,
        metavar="E",
        help="reject runs without differential privacy at this epsilon or lower",
    )
