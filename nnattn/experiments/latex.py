"""The tables and the figure of a comparison or a benchmark as LaTeX."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from nnattn.experiments import tables
from nnattn.experiments.tables import Cell, Result, Table

MAX_TABLE_METRICS = 4
MAX_TABLE_LINES = 40  # a float cannot break across pages
# LaTeX would read a row's leading [ or * as an option of the preceding line break.
ASCII_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathrm{o} pi rho varsigma sigma"
ESCAPES = (
    ASCII_ESCAPES
    | {"±": r"$\pm$", "`": r"\textasciigrave{}", '"': r"{\fontencoding{T1}\selectfont\textquotedbl}"}
    | {
        chr(code): f"$\\{name}$"
        for code, name in enumerate(
            f"{GREEK_NAMES} tau upsilon phi chi psi omega".split(), ord("\N{GREEK SMALL LETTER ALPHA}")
        )
    }
)
PORTABLE_CHARACTER = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")  # those that the default font encoding has
# pdfLaTeX stops at a character that it has no definition for, so the code point is printed in its place.
PREAMBLE = r"""% Needs \usepackage{booktabs,graphicx}.
\DeclareRobustCommand{\nnattnchar}[2]{\ifdefined\Umathcode#1\else\ifcsname u8:\detokenize{#1}\endcsname
{\fontencoding{T1}\selectfont#1}\else[U+#2]\fi\fi}"""


def escape_latex(text: str) -> str:
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    escaped = re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # no ligatures


def _escape_character(character: str) -> str:
    if character in ESCAPES or PORTABLE_CHARACTER.match(character):
        return ESCAPES.get(character, character)
    code = f"{ord(character):04X}"
    return rf"\nnattnchar{{{character}}}{{{code}}}" if character.isprintable() else f"{{[U+{code}]}}"


def format_latex(groups: Sequence[Result], notes: Sequence[str], figure_name: str) -> str:
    lines = [PREAMBLE]
    for group in groups:
        subject, key = f"{group['title']}: {tables.describe_cases(group)}.", group["score"]
        primary = {key: tables.get_metric_titles(group)[key]}
        spread = " Mean ± standard deviation over seeds." * any(len(run.get("seeds", ())) > 1 for run in group["runs"])
        scores = tables.build_score_table(group, tables.get_metric_titles(group, MAX_TABLE_METRICS))
        footnote = " ".join(notes) if group is groups[0] else ""
        lines += _format_floats(scores, f"{subject}{spread} In parentheses, 95% intervals.", footnote)
        caption = f"{subject} {primary[key]} of each class.{spread}"
        lines += _format_floats(tables.build_class_table(group, key, has_intervals=False), caption)
        caption = f"{subject} Differences with 95% intervals, and p before and after Holm's correction."
        lines += _format_floats(tables.build_pair_table(group, primary), caption)
    lines += [
        r"\begin{figure}",
        r"\centering",
        rf"\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{{{figure_name}}}",
        r"\caption{Scores and their differences, with 95\% intervals.}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"


def _format_floats(table: Table, caption: str, footnote: str = "") -> Iterator[str]:
    """Yield the lines of as many floats as the rows need. A table shrinks to the line's width, and never grows."""
    row_count = MAX_TABLE_LINES // (1 + any(cell.interval for row in table.rows for cell in row))
    for start in range(0, len(table.rows), row_count):
        yield from (
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{escape_latex(caption + ' Continued.' * (start > 0))}}}",
        )
        yield r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
        yield from (r"\toprule", " & ".join(map(escape_latex, table.header)) + r" \\", r"\midrule")
        for row in table.rows[start : start + row_count]:
            yield from _format_row(row)
        yield from (r"\bottomrule", r"\end{tabular}}")
        if footnote and not start:
            yield rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {escape_latex(footnote)}}}"
        yield r"\end{table*}"


def _format_row(cells: Sequence[Cell]) -> Iterator[str]:
    yield " & ".join(escape_latex(cell.text) for cell in cells) + r" \\"
    if any(cell.interval for cell in cells):
        yield " & ".join(cell.interval and rf"{{\scriptsize {escape_latex(cell.interval)}}}" for cell in cells) + r" \\"
