"""Render tables as LaTeX and Markdown. All text is escaped, so a name cannot inject markup."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from fl_crypt.reporting.formatting import replace_unprintable
from fl_crypt.reporting.html import Table

_MAX_LATEX_WIDTH = 78  # characters of \small type in the narrowest common text width

# \section is defined inside a paper. Elsewhere, the file adds a preamble so that it compiles alone.
_LATEX_HEADER = r"""% From fl-crypt. \input this file after \usepackage{booktabs}, or compile it.
\ifdefined\section\def\flcryptend{}\else
  \documentclass{article}\usepackage[margin=2cm]{geometry}\usepackage{booktabs}
  \def\flcryptend{\end{document}}\begin{document}
\fi
"""

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Without braces, \\ and the booktabs rules would parse these as optional arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": r"\`{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "ε": r"$\varepsilon$",
    "λ": r"$\lambda$",  # Unicode spells its name "LAMDA"
}
# The Unicode names of the accented letters that pdflatex typesets, up to Latin Extended-A.
_ACCENTED_LETTER_NAME = re.compile(
    r"LATIN \w+ LETTER \w WITH (ACUTE|GRAVE|CIRCUMFLEX|DIAERESIS|TILDE|CARON|CEDILLA|RING ABOVE)"
)
_LATIN_EXTENDED_A_END = 0x180


def render_latex(tables: Sequence[Table]) -> str:
    """Return booktabs tables. One that is wider than a page is split by columns."""
    lines = [_LATEX_HEADER]
    for table in tables:
        lines += [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{_escape_latex(table.caption)}.}}",
        ]
        for column_indices in _split_columns(table):
            lines += _render_tabular(table, column_indices)
        if table.note:
            lines.append(rf"\smallskip{{\footnotesize {_escape_latex(table.note)}\par}}")
        lines += [r"\end{table}", ""]
    return "\n".join([*lines, r"\flcryptend", ""])


def render_markdown(tables: Sequence[Table]) -> str:
    """Return each table between its caption and its note."""
    lines = []
    for table in tables:
        header, *rows = (
            f"| {' | '.join(_escape_markdown(str(cell)) for cell in row)} |"
            for row in (table.headers, *table.rows)
        )
        alignment_row = "|---|" + "---:|" * (len(table.headers) - 1)
        lines += [f"**{_escape_markdown(table.caption)}**", "", header, alignment_row, *rows, ""]
        if table.note:
            lines += [_escape_markdown(table.note), ""]
    return "\n".join(lines)


def _split_columns(table: Table) -> Iterator[list[int]]:
    """Yield the column indices of parts that fit on a page. Each part repeats column 0."""
    columns = zip(table.headers, *table.rows, strict=True)
    widths = [2 + max(len(str(cell)) for cell in column) for column in columns]
    indices = [0]
    for next_index in range(1, len(widths)):
        total_width = sum(widths[index] for index in (*indices, next_index))
        if len(indices) > 1 and total_width > _MAX_LATEX_WIDTH:
            yield indices
            indices = [0]
        indices.append(next_index)
    yield indices


def _render_tabular(table: Table, column_indices: list[int]) -> list[str]:
    header, *rows = (
        " & ".join(_escape_latex(str(row[index])) for index in column_indices) + r" \\"
        for row in (table.headers, *table.rows)
    )
    alignment = "l" + "c" * (len(column_indices) - 1)
    return [
        r"\smallskip",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}\par",
    ]


def _escape_latex(text: str) -> str:
    escaped = "".join(map(_escape_latex_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"(^|[ \]}])-(?=\d)", r"\1$-$", escaped)  # a minus sign, not a hyphen


def _escape_latex_character(character: str) -> str:
    """Escape `character`. pdflatex fails on one that its fonts lack, so that becomes U+XXXX."""
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    if not character.isprintable():
        return " "
    if character.isascii() or character in "ßæÆøØłŁ":
        return character
    name = unicodedata.name(character, "")
    if ord(character) < _LATIN_EXTENDED_A_END and _ACCENTED_LETTER_NAME.fullmatch(name):
        return character
    is_small_greek = "\N{GREEK SMALL LETTER ALPHA}" <= character <= "\N{GREEK SMALL LETTER OMEGA}"
    if is_small_greek and not name.endswith(("OMICRON", "FINAL SIGMA")):
        return f"$\\{name.split()[-1].lower()}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[<>|&~$]", r"\\\g<0>", replace_unprintable(text))
