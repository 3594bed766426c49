"""Parsing and formatting references to a run's clients, by id or by site name."""

import textwrap
import unicodedata

from fl_crypt.runs.results import Results
from fl_crypt.system.errors import InputError

_MAX_SITE_LIST_LENGTH = 200


def resolve_client_id(results: Results, client: int | str) -> int:
    """Return the id of the client that `--client` names.

    Args:
        results: The run's results.
        client: An id, or a string with an id or a site's name. The forms `number=1` and `site=1`
            are unambiguous.

    Raises:
        InputError: `client` matches no client, or several.
    """
    text = f"number={client}" if isinstance(client, int) else unicodedata.normalize("NFC", client)
    explicit_form_by_id = {}
    for entry in results["clients"]:
        client_id = entry["id"]
        site = entry.get("site")
        if text in (str(client_id), f"number={client_id}"):
            explicit_form_by_id[client_id] = f"number={client_id}"
        elif site and text in (site, f"site={site}"):
            explicit_form_by_id[client_id] = f"site={site}"
    if not explicit_form_by_id:
        raise InputError(f"client={client}: the run has clients {format_client_choices(results)}")
    if len(explicit_form_by_id) > 1:
        options = [
            f"--client {explicit_form} for {format_client_name(results, client_id)}"
            for client_id, explicit_form in explicit_form_by_id.items()
        ]
        raise InputError(f"{client} could mean several clients; write {', or '.join(options)}")
    return next(iter(explicit_form_by_id))


def format_client_name(results: Results, client_id: int) -> str:
    """Return a client's name for a message, such as "client 2 (site leeds)"."""
    site = results["clients"][client_id].get("site")
    return f"client {client_id} (site {site})" if site else f"client {client_id}"


def format_client_choices(results: Results) -> str:
    """Return the values that `--client` accepts, such as "0 to 2 (bonn, leeds, oslo)"."""
    id_range = f"0 to {len(results['clients']) - 1}"
    sites = ", ".join(entry["site"] for entry in results["clients"] if entry.get("site"))
    return f"{id_range} ({textwrap.shorten(sites, _MAX_SITE_LIST_LENGTH)})" if sites else id_range
