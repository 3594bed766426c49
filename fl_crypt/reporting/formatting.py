"""Text formats of metrics, percentages, byte counts and durations."""

from dataclasses import dataclass
from typing import Any

TableData = tuple[list[str], list[list[Any]]]  # headers and rows

MISSING = "-"  # the text of a value that was not measured

_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")


@dataclass(frozen=True)
class MetricFormat:
    """The display name and number format of a metric."""

    name: str
    is_percentage: bool = True

    @property
    def title(self) -> str:
        """The name with a capital first letter."""
        return self.name[0].upper() + self.name[1:]

    def format_number(self, value: float, sign: str = "") -> str:
        """Return `value` without its unit. With `sign="+"`, a positive value has a sign too."""
        return f"{100 * value:{sign}.1f}" if self.is_percentage else f"{value:{sign}.3f}"

    def format_value(self, value: float | None) -> str:
        """Return `value` with its unit, or a dash for None."""
        if value is None:
            return MISSING
        return self.format_number(value) + ("%" if self.is_percentage else "")


METRIC_FORMATS = {
    "accuracy": MetricFormat("accuracy"),
    "balanced_accuracy": MetricFormat("balanced accuracy"),
    "macro_f1": MetricFormat("macro F1"),
    "macro_auc": MetricFormat("macro AUC", is_percentage=False),
    "calibration_error": MetricFormat("calibration error"),
    "worst_client_accuracy": MetricFormat("worst client's accuracy"),
    "client_accuracy_std": MetricFormat("spread over clients"),
    "loss": MetricFormat("loss", is_percentage=False),
}


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage with one decimal, or a dash for None."""
    return MISSING if fraction is None else f"{fraction:.1%}"


def format_bytes(byte_count: float | None) -> str:
    """Return `byte_count` in decimal units, such as "1.5 MB", or a dash for None."""
    if byte_count is None:
        return MISSING
    digit_count = len(str(int(byte_count)))
    exponent = min((digit_count - 1) // 3, len(_BYTE_UNITS) - 1)
    decimals = 1 if exponent else 0
    return f"{byte_count / 1000**exponent:.{decimals}f} {_BYTE_UNITS[exponent]}"


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, or from two minutes on in minutes."""
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def append_remarks(text: str, remarks: list[str]) -> str:
    """Return `text` followed by `remarks` in parentheses, if there are any."""
    return f"{text} ({', '.join(remarks)})" if remarks else text


def replace_unprintable(text: str) -> str:
    """Replace control characters with spaces. Neither XML nor a Markdown cell can hold them."""
    return "".join(character if character.isprintable() else " " for character in text)
