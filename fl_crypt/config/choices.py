"""The config groups in conf/. `--help` imports this module, so it imports no library."""

from pathlib import Path

# Located by path instead of by import, because many users have a `conf` package of their own.
CONF_DIRECTORY = Path(__file__).resolve().parents[2] / "conf"


def list_config_groups() -> dict[str, list[str]]:
    """Return each group's choices, such as `{"model": ["vit_base", ...], ...}`."""
    choices_by_group: dict[str, list[str]] = {}
    for path in sorted(CONF_DIRECTORY.glob("*/*.yaml")):
        choices_by_group.setdefault(path.parent.name, []).append(path.stem)
    return choices_by_group
