import shutil
import subprocess

import pytest

from fl_crypt.reporting.html import Table
from fl_crypt.reporting.markup import render_latex, render_markdown

MARKUP_NAMES = [r"\input{nowhere} 100% a_b & #1 $x^2$ ~", "[1pt] | <b>*x*</b>\n\n`", "*猫\x07"]
WIDE_TABLE = Table("Wide", ["Method", *["dirichlet, alpha=0.1"] * 9], [["x", *["1"] * 9]])


def compile_latex(path):
    """Run pdflatex on `path`, assert that it succeeds, and return its log."""
    assert shutil.which("pdflatex"), "this test needs pdflatex, with booktabs"
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape"]
    process = subprocess.run([*command, path.name], cwd=path.parent, capture_output=True)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log
    return log


def test_render_markdown_escapes_cells():
    table = Table("Caption", ["a", "b"], [[name, 1] for name in MARKUP_NAMES])
    lines = render_markdown([table]).splitlines()
    assert lines[5] == r"| \[1pt] \| \<b\>\*x\*\</b\>  \` | 1 |"


@pytest.mark.slow
def test_render_latex_compiles_alone_with_any_character(tmp_path):
    characters = "".join(map(chr, range(0x400)))
    names = [*MARKUP_NAMES, *(characters[start : start + 4] for start in range(0, 0x400, 4))]
    tables = [Table(name, [name, name], [[name, "-1.0"]], note=name) for name in MARKUP_NAMES]
    tables += [Table("All", ["a", "b"], [[name, 1] for name in names]), WIDE_TABLE]
    (tmp_path / "table.tex").write_text(render_latex(tables))
    compile_latex(tmp_path / "table.tex")


@pytest.mark.slow
def test_render_latex_fits_inside_paper(tmp_path):
    (tmp_path / "table.tex").write_text(render_latex([WIDE_TABLE]))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\input{table}\typeout{The paper continues}\end{document}"
    )
    log = compile_latex(tmp_path / "paper.tex")
    assert "The paper continues" in log
    assert "Overfull" not in log
