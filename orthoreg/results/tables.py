"""statsmodels tables that keep to 80 columns and treat users' text as text."""

import copy
import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from statsmodels.iolib import summary, summary2
from statsmodels.iolib.table import SimpleTable

WIDTH = 78  # as wide as an OLS summary
# Signs that pdflatex does not know as text.
_SIGNS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≠≈∞"
_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi "
    "rho sigma tau upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma "
    "Phi Psi Omega leq geq neq approx infty"
)
_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "²": r"\textsuperscript{2}",
        "−": "-",
    }
    | {
        sign: rf"\ensuremath{{\{command}}}"
        for sign, command in zip(_SIGNS, _COMMANDS.split(), strict=True)
    }
)
_WIDE = ("Formula:", "Absorbed:", "Clustered By:")  # facts that get a whole line
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*(e[+-]?\d+)?|inf)")


def number(value: float) -> str:
    """Format an estimate with at least two significant digits."""
    if 1e3 <= abs(value) < 1e12:  # no separators, so that CSV stays numeric
        return f"{value:.{2 if abs(value) < 1e6 else 0}f}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.4g}"


def statistic(value: float) -> str:
    """Format a test statistic, a p-value or a ratio."""
    if abs(value) < 1e4:
        return f"{value:.3f}"
    return f"{value:.0f}" if abs(value) < 1e9 else f"{value:.3g}"


def interval_headings(alpha: float) -> dict[str, str]:
    """Head the columns of an interval's ends, as statsmodels does."""
    return {"ci_lower": f"[{alpha / 2:g}", "ci_upper": f"{1 - alpha / 2:g}]"}


class Table(SimpleTable):
    """Rows of text under headers; the first cell of a row is its label."""

    def __init__(self, rows: Sequence[Sequence[str]], title: str | None = None) -> None:
        super().__init__([list(row) for row in rows], title=title)
        for position, row in enumerate(self):
            self._mark(position, row)

    def _mark(self, position: int, row: Any) -> None:
        row[0].datatype = "stub"
        if position == 0:
            row.datatype, row.dec_below = "header", "header_dec_below"
            for cell in row[1:]:
                cell.datatype = "header"

    def lines(self) -> list[str]:
        """Lay the rows out. A label that is too long gets lines of its own."""
        rows = self.data
        tight = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][1:]
        label = max(len(row[0]) for row in rows)
        spare = max(min((WIDTH - label - sum(tight)) // len(tight), 3), 0)
        widths = [width + spare for width in tight]
        room = max(WIDTH - sum(widths), 1)
        lines = []
        for name, *cells in rows:
            if len(name) > room:
                lines += textwrap.wrap(name, WIDTH)
                name = ""
            lines.append(name.ljust(room) + "".join(map(str.rjust, cells, widths)))
            if len(rows) > 1 and "-" * WIDTH not in lines:
                lines.append("-" * WIDTH)
        return [line.rstrip() for line in lines]

    def as_text(self, **fmt_dict: Any) -> str:
        """Give the table as text."""
        title = [line.center(WIDTH) for line in textwrap.wrap(self.title or "", WIDTH)]
        return "\n".join([*title, "=" * WIDTH, *self.lines(), "=" * WIDTH])

    def as_html(self, **fmt_dict: Any) -> str:
        """Give the table as HTML."""
        return SimpleTable.as_html(self._escaped(html.escape), **fmt_dict)

    def as_latex_tabular(self, center: bool = True, **fmt_dict: Any) -> str:
        """Give the table as a LaTeX tabular, which needs booktabs."""
        options = {"replacements": {}, "data_aligns": "r", "header_align": "r"}
        escaped = self._escaped(latex)
        return SimpleTable.as_latex_tabular(escaped, center, **options | fmt_dict)

    def as_csv(self, **fmt_dict: Any) -> str:
        """Give the table as CSV."""
        return _csv([[self.title]] * bool(self.title) + self.data)

    def _escaped(self, escape: Callable[[str], str]) -> "Table":
        table = copy.deepcopy(self)
        table.title = table.title and escape(table.title)
        for row in table:
            for cell in row:
                cell.data = escape(cell.data)
        return table


class Facts(Table):
    """Two lists of labels and values, side by side, and long ones across both."""

    @classmethod
    def of(
        cls,
        left: Sequence[tuple[str, str]],
        right: Sequence[tuple[str, str]],
        title: str,
    ) -> "Facts":
        """Pair up the two lists."""
        first, second = ([(f"{x}:", value) for x, value in s] for s in (left, right))
        wide = [(x, value, "", "") for y in _WIDE for x, value in first if x == y]
        first = [fact for fact in first if fact[0] not in _WIDE]
        rows = [a + b for a, b in zip_longest(first, second, fillvalue=("", ""))]
        return cls(rows + wide, title)

    def _apart(self) -> tuple[list[list[str]], list[list[str]]]:
        """Give the rows of the two lists, and the wide ones."""
        rows = [row for row in self.data if row[0] not in _WIDE]
        return rows, self.data[len(rows) :]

    def _mark(self, position: int, row: Any) -> None:
        row[0].datatype = row[2].datatype = "stub"

    def lines(self) -> list[str]:
        """Lay the two lists out. A long value goes on below its label."""
        rows, wide = self._apart()
        left = [line for row in rows for line in _fact(row[0], row[1], 39)]
        right = [line for row in rows for line in _fact(row[2], row[3], 36)]
        pairs = zip_longest(left, right, fillvalue="")
        lines = [f"{a:39}   {b}".rstrip() for a, b in pairs]
        indent = max((len(row[0]) + 1 for row in wide), default=0)
        for label, value, *_ in wide:
            lines += textwrap.wrap(
                value,
                WIDTH,
                initial_indent=label.ljust(indent),
                subsequent_indent=" " * indent,
                break_on_hyphens=False,
            )
        return lines

    def as_latex_tabular(self, center: bool = True, **fmt_dict: Any) -> str:
        """Give the table as a LaTeX tabular, in which the wide rows wrap."""
        rows, wide = self._apart()
        text = Table.as_latex_tabular(Facts(rows, self.title), center, **fmt_dict)
        cell = r"\multicolumn{3}{p{0.7\linewidth}}"
        more = [
            f"\\textbf{{{label}}} & {cell}{{{latex(value)}}} \\\\\n"
            for label, value, *_ in wide
        ]
        return text.replace("\\bottomrule", "".join(more) + "\\bottomrule")


def _fact(label: str, value: str, width: int) -> list[str]:
    if len(label) + len(value) < width:
        return [label + value.rjust(width - len(label))] * bool(label)
    return [label, *(line.rjust(width) for line in textwrap.wrap(value, width))]


class Summary(summary.Summary):
    """A statsmodels summary of our tables, with numbered notes."""

    def __init__(self, tables: Sequence[Table], notes: Sequence[str]) -> None:
        super().__init__()
        self.tables = list(tables)
        numbered = [f"[{i}] {note}" for i, note in enumerate(notes, 1)]
        # A note is one line here, so each format can break it in its own way.
        self.add_extra_txt(
            ["Notes:" * bool(notes), *(" ".join(n.splitlines()) for n in numbered)]
        )

    def _notes(self) -> list[str]:
        return (self.extra_txt or "").splitlines()

    def as_text(self) -> str:
        """Give the summary as text."""
        wrap = textwrap.TextWrapper(
            WIDTH, subsequent_indent="    ", break_on_hyphens=False
        )
        notes = "\n".join(map(wrap.fill, self._notes()))
        return f"{summary.summary_return(self.tables, 'text')}\n\n{notes}"

    def as_html(self) -> str:
        """Give the summary as HTML."""
        notes = "<br/>".join(map(html.escape, self._notes()))
        return f"{summary.summary_return(self.tables, 'html')}<br/><br/>{notes}"

    def as_latex(self) -> str:
        """Give the summary as LaTeX, which needs booktabs."""
        tables = "\n".join(table.as_latex_tabular() for table in self.tables)
        return f"{tables}\n\n" + " \\newline\n".join(map(latex, self._notes()))

    def as_csv(self) -> str:
        """Give the summary as CSV."""
        notes = _csv([[note] for note in self._notes()])
        return f"{summary.summary_return(self.tables, 'csv')}\n\n{notes}"


class FrameSummary(summary2.Summary):
    """statsmodels' second kind of summary: its tables are DataFrames."""

    def __init__(self, printed: Summary, frames: Sequence[Any]) -> None:
        super().__init__()
        self.title, self._printed = printed.tables[0].title, printed
        for frame in frames:
            self.add_df(frame)

    def _shown(self) -> Summary:
        shown = copy.copy(self._printed)
        shown.add_extra_txt([shown.extra_txt, *self.extra_txt])
        return shown

    def as_text(self) -> str:
        """Give the summary as text."""
        return self._shown().as_text()

    def as_html(self) -> str:
        """Give the summary as HTML."""
        return self._shown().as_html()

    def as_latex(self, label: str = "") -> str:
        """Give the summary as a LaTeX table."""
        head = f"\\caption{{{latex(self.title)}}}\n\\label{{{label}}}"
        return f"\\begin{{table}}\n{head}\n{self._shown().as_latex()}\n\\end{{table}}"


def latex(text: str) -> str:
    """Escape text, so that LaTeX prints it as it is."""
    return " ".join(text.splitlines()).translate(_LATEX)


def _csv(rows: Sequence[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        # A spreadsheet would run these as formulas.
        formula = text.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(
            text
        )
        return "'" + text if formula else text

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return buffer.getvalue().rstrip("\n")
