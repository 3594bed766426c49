"""The content model of a report, and its rendering as one self-contained HTML file.

A report is built from results alone, never from images.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from fl_crypt.reporting.plotting import render_figure
from fl_crypt.runs.directory import REPORT_DIRECTORY
from fl_crypt.system import files

FIGURE_FORMATS = ("pdf", "png")  # optional; SVG is always written

_MAX_OPEN_ROWS = 25  # a longer table starts collapsed


@dataclass(frozen=True)
class Table:
    """A table with a caption above it and a note below it."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_collapsed: bool = False
    note: str = ""


@dataclass(frozen=True)
class Plot:
    """A figure with its caption."""

    name: str  # the stem of its file names
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Section:
    """A titled part of a page: text, then figures, then tables."""

    title: str
    text: str = ""
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Page:
    """A whole report. `headline` maps the names of its main metrics to their formatted values."""

    title: str
    summary: str
    headline: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    sections: Sequence[Section] = ()

    def write(self, directory: Path, formats: Sequence[str]) -> Path:
        """Write report.html and report/figures/. Nothing is written unless all of it renders.

        Args:
            directory: The directory of the run, sweep or comparison.
            formats: The `FIGURE_FORMATS` to write besides SVG; other values are ignored. A format
                that already has files is always updated.

        Returns:
            The path of report.html.
        """
        figure_directory = directory / REPORT_DIRECTORY / "figures"
        extra_formats = [
            name
            for name in FIGURE_FORMATS
            if name in formats or any(figure_directory.glob(f"*.{name}"))
        ]
        contents = {}
        encoded_svgs = {}
        for plot in (plot for section in self.sections for plot in section.plots):
            svg = render_figure(plot.figure, "svg")
            encoded_svgs[plot.name] = base64.b64encode(svg).decode()
            contents[figure_directory / f"{plot.name}.svg"] = svg
            for file_format in extra_formats:
                path = figure_directory / f"{plot.name}.{file_format}"
                contents[path] = render_figure(plot.figure, file_format)

        template = jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        html = template.render(page=self, encoded_svgs=encoded_svgs, max_open_rows=_MAX_OPEN_ROWS)
        page_path = directory / "report.html"
        contents[page_path] = html.encode(errors="replace")
        for path, content in contents.items():
            files.write_bytes(path, content)
        return page_path


# The template is a string because Flower's app bundle excludes HTML files.
_TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ page.title }} · fl-crypt</title>
<style>
  * { box-sizing: border-box; }
  body { max-width: 1080px; margin: 0 auto; padding: 24px 16px 48px; background: #fff;
         color: #1c2430; font: 16px/1.5 system-ui, sans-serif; overflow-wrap: break-word; }
  h1 { margin: 0; font-size: 1.7rem; line-height: 1.25; }
  h2 { margin: 40px 0 4px; padding-top: 16px; border-top: 1px solid #dde2e8; font-size: 1.25rem; }
  p { max-width: 75ch; margin: 4px 0 12px; color: #485261; }
  .warning { max-width: none; padding: 8px 12px; border-left: 4px solid #d55e00;
             background: #fdf1e8; color: inherit; }
  .note { margin-top: 6px; font-size: .85rem; }
  dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr));
       gap: 8px; margin: 16px 0; }
  dl div { padding: 10px 12px; border-radius: 6px; background: #f2f5f8; }
  dt, figcaption { color: #485261; font-size: .85rem; }
  dd { margin: 0; font-size: 1.35rem; font-weight: 600; }
  .plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr));
           gap: 16px 32px; }
  figure { margin: 0; }
  img { display: block; width: 100%; max-width: 560px; }
  details { margin-top: 16px; }
  summary { cursor: pointer; font-weight: 600; }
  /* A shadow at the right edge shows that a table can be scrolled. */
  .scroll { overflow-x: auto;
            background: linear-gradient(#fff, #fff) right / 16px 100% no-repeat local,
            linear-gradient(to left, #0003, #0000) right / 16px 100% no-repeat scroll; }
  table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
  th, td { padding: 5px 10px; border-bottom: 1px solid #e6eaee; text-align: right; }
  th { color: #485261; vertical-align: bottom; }
  th:first-child, td:first-child { text-align: left; }
  th:first-child, td:first-child { padding-left: 0; }
  td.short { white-space: nowrap; }
  @media (max-width: 480px) { table { font-size: .8rem; } th, td { padding: 4px 6px; } }
</style>
</head>
<body>
<h1>{{ page.title }}</h1>
<p>{{ page.summary }}</p>
{% for warning in page.warnings %}
<p class="warning">{{ warning }}</p>
{% endfor %}
<dl>
  {% for name, value in page.headline.items() %}
  <div><dt>{{ name }}</dt><dd>{{ value }}</dd></div>
  {% endfor %}
</dl>
{% for section in page.sections %}
<section>
  <h2>{{ section.title }}</h2>
  {% if section.text %}<p>{{ section.text }}</p>{% endif %}
  <div class="plots">
    {% for plot in section.plots %}
    <figure>
      <img alt="{{ plot.caption }}" src="data:image/svg+xml;base64,{{ encoded_svgs[plot.name] }}">
      <figcaption>{{ plot.caption }}</figcaption>
    </figure>
    {% endfor %}
  </div>
  {% for table in section.tables %}
  <details{% if not table.is_collapsed and table.rows|length <= max_open_rows %} open{% endif %}>
    <summary>{{ table.caption }}</summary>
    <div class="scroll" tabindex="0"><table>
      <tr>{% for header in table.headers %}<th scope="col">{{ header }}</th>{% endfor %}</tr>
      {% for row in table.rows %}
      <tr>
        {% for cell in row %}
        <td{% if cell|string|length < 18 %} class="short"{% endif %}>{{ cell }}</td>
        {% endfor %}
      </tr>
      {% endfor %}
    </table></div>
    {% if table.note %}<p class="note">{{ table.note }}</p>{% endif %}
  </details>
  {% endfor %}
</section>
{% endfor %}
</body>
</html>
"""
