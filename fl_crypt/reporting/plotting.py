"""The figures of a report, sized for one column of a paper and for a phone."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_crypt.reporting import lda_head
from fl_crypt.reporting.formatting import replace_unprintable

Curve = Mapping[int, float]  # one run's values by round number

_WIDTH_INCHES = 4.4
_HEIGHT_INCHES = 2.9
_MAX_NAMED_TICKS = 20  # an axis with more categories shows their indices
_MAX_ROC_LEGEND_ENTRIES = 10
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
_MARKERS = "osD^v"
# Marker and colour of the plaintext, encrypted, no-key and wrong-key accuracies.
_CLIENT_MARKERS = [("o", _COLOURS[0]), ("+", _COLOURS[1]), ("x", "#555555"), ("s", "#999999")]
_RC_PARAMS: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a class name may contain dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "fl-crypt",
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "savefig.dpi": 300,
}


@contextmanager
def _use_report_style() -> Iterator[None]:
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


@_use_report_style()
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a file in `file_format`. SVG omits the date, to be reproducible."""
    buffer = io.BytesIO()
    metadata = {"Date": None} if file_format == "svg" else None
    figure.savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()


@_use_report_style()
def plot_learning_curves(
    curves_by_name: Mapping[str, Sequence[Curve]], y_label: str, *, is_percentage: bool
) -> Figure:
    """Plot the mean of each set of curves, in a band of one sample standard deviation.

    Args:
        curves_by_name: The curves of each legend entry, one for each seed.
        y_label: The label of the vertical axis.
        is_percentage: Whether the values are fractions to show as percentages.
    """
    has_legend = len(curves_by_name) > 1 or any(lda_head.NAME in name for name in curves_by_name)
    legend_names = [_wrap_label(name, 55) for name in curves_by_name] if has_legend else []
    fits_one_row = sum(len(name) + 8 for name in legend_names) < 60
    if fits_one_row:
        legend_line_count = min(len(legend_names), 1)
    else:
        legend_line_count = sum(map(_count_lines, legend_names))

    figure, axes = _create_figure(_HEIGHT_INCHES + 0.2 * legend_line_count)
    handles = []
    for index, curves in enumerate(curves_by_name.values()):
        rounds = sorted({round_number for curve in curves for round_number in curve})
        samples = [[curve[number] for curve in curves if number in curve] for number in rounds]
        mean = np.array([np.mean(values) for values in samples])
        std = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in samples])
        style = _get_series_style(index)
        handles += axes.plot(rounds, mean, markevery=1 + len(rounds) // 15, markersize=4, **style)
        axes.fill_between(rounds, mean - std, mean + std, color=style["color"], alpha=0.15, lw=0)
    axes.set(xlabel="round", ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", alpha=0.3)
    if is_percentage:
        _set_percent_ticks(axes.yaxis)
    if legend_names:
        column_count = len(legend_names) if fits_one_row else 1
        figure.legend(handles, legend_names, loc="outside lower center", ncols=column_count)
    return figure


@_use_report_style()
def plot_final_accuracies(
    accuracies_by_name: Mapping[str, Sequence[float]], x_label: str
) -> Figure:
    """Plot a row for each name, with a dot for each accuracy and a bar at their mean."""
    names = [_wrap_label(name, 26) for name in accuracies_by_name]
    row_height = 0.12 + 0.16 * max(map(_count_lines, names))
    figure, axes = _create_figure(0.8 + row_height * len(names))
    for row, accuracies in enumerate(accuracies_by_name.values()):
        style = _get_series_style(row)
        axes.plot(accuracies, [row] * len(accuracies), linestyle="", alpha=0.7, **style)
        axes.plot(np.mean(accuracies), row, "|", color="black", markersize=14)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel=x_label, ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="x", alpha=0.3)
    _set_percent_ticks(axes.xaxis)
    return figure


@_use_report_style()
def plot_client_accuracies(
    client_names: Sequence[str], accuracies_by_label: Mapping[str, Sequence[float | None]]
) -> Figure:
    """Plot each client's accuracies. A cross inside its ring shows that encryption is lossless.

    Args:
        client_names: The labels of the horizontal axis.
        accuracies_by_label: The plaintext, encrypted, no-key and wrong-key accuracies, in this
            order, each with one value per client. None leaves a gap.
    """
    client_count = len(client_names)
    marker_size = 9 if client_count <= 40 else 5
    margin = max(0.5, client_count / 50)
    figure, axes = _create_figure(_HEIGHT_INCHES + 0.2)
    for index, (label, accuracies) in enumerate(accuracies_by_label.items()):
        if index > 0 and all(accuracy is None for accuracy in accuracies):
            continue
        marker, colour = _CLIENT_MARKERS[index]
        axes.plot(
            np.array(accuracies, float),
            marker,
            color=colour,
            label=label,
            markerfacecolor="none",
            markersize=marker_size,
            markeredgewidth=marker_size / 8,
            clip_on=False,
        )
    axes.set(ylabel="accuracy", ylim=(0, 1.03), xlim=(-margin, client_count - 1 + margin))
    axes.grid(axis="y", alpha=0.3)
    _set_category_ticks(axes.xaxis, client_names, "client")
    _set_percent_ticks(axes.yaxis)
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1, handletextpad=0.1)
    return figure


@_use_report_style()
def plot_count_matrix(
    counts: np.ndarray, row_names: Sequence[str], column_names: Sequence[str], labels: Sequence[str]
) -> Figure:
    """Plot a heat map, with the counts in its cells if they fit, and otherwise a colour bar.

    Args:
        counts: Integers of shape (rows, columns).
        row_names: The name of each row.
        column_names: The name of each column.
        labels: The labels of the row axis, the column axis and the colour bar.
    """
    row_label, column_label, count_label = labels
    figure, axes = _create_figure(_HEIGHT_INCHES + (0.9 if len(row_names) > 5 else 0))
    image = axes.imshow(counts, cmap="Blues", aspect="auto", vmin=0, interpolation="none")
    _set_category_ticks(axes.yaxis, row_names, row_label)
    _set_category_ticks(axes.xaxis, column_names, column_label)
    max_count = counts.max()
    if max(counts.shape) <= 10 and len(column_names) * len(str(max_count)) <= 30:
        for (row, column), count in np.ndenumerate(counts):
            if count:
                colour = "white" if count > max_count / 2 else "black"
                axes.text(column, row, count, ha="center", va="center", color=colour, size=8)
    else:
        figure.colorbar(image, label=count_label, ticks=MaxNLocator(integer=True))
    return figure


@_use_report_style()
def plot_roc_curves(rates_by_name: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Plot ROC curves from their false and true positive rates. Up to ten get a legend."""
    has_legend = len(rates_by_name) <= _MAX_ROC_LEGEND_ENTRIES
    legend_height = 0.1 * len(rates_by_name) + 0.1 if has_legend else 0
    figure, axes = _create_figure(_WIDTH_INCHES - 0.4 + legend_height)
    axes.plot([0, 1], [0, 1], ":", color="#999999", lw=1)
    handles = []
    for index, rates in enumerate(rates_by_name.values()):
        style: dict[str, Any] = {"color": _COLOURS[0], "alpha": 0.3, "lw": 0.7}
        if has_legend:
            line_style = "--" if index >= len(_COLOURS) else "-"
            style = {"color": _get_series_style(index)["color"], "linestyle": line_style}
        handles += axes.plot(*rates, clip_on=False, **style)
    axes.set(xlabel="false positive rate (1 - specificity)", xlim=(0, 1))
    axes.set(ylabel="true positive rate (recall)", ylim=(0, 1))
    _set_percent_ticks(axes.xaxis)
    _set_percent_ticks(axes.yaxis)
    if has_legend:
        names = [_wrap_label(name, 24) for name in rates_by_name]
        figure.legend(handles, names, loc="outside lower center", ncols=2)
    return figure


def _create_figure(height_inches: float) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, figure.add_subplot()


def _get_series_style(index: int) -> dict[str, str]:
    """Return a colour and a marker. The markers shift by one each time the colours repeat."""
    cycle, colour_index = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour_index], "marker": _MARKERS[(index + cycle) % len(_MARKERS)]}


def _set_percent_ticks(axis: Any) -> None:
    axis.set_major_formatter(lambda fraction, _: f"{100 * fraction:.4g}%")


def _set_category_ticks(axis: Any, names: Sequence[str], label: str) -> None:
    if len(names) > _MAX_NAMED_TICKS:
        axis.set_major_locator(MaxNLocator(integer=True))
        axis.set_label_text(f"{label} index")
        return
    tick_labels = [
        replace_unprintable(name if len(name) <= 16 else f"{name[:9]}…{name[-6:]}")
        for name in names
    ]
    would_overlap = axis.axis_name == "x" and max(map(len, tick_labels)) * len(tick_labels) > 40
    rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if would_overlap else {}
    axis.set_ticks(range(len(tick_labels)), tick_labels, **rotation)
    axis.set_label_text(label)


def _wrap_label(label: str, width: int) -> str:
    return textwrap.fill(replace_unprintable(label), width, max_lines=4, placeholder="…")


def _count_lines(text: str) -> int:
    return text.count("\n") + 1
