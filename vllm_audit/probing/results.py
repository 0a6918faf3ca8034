# SPDX-License-Identifier: Apache-2.0
"""What a probe has found, as a table, a report, or a test for each provider."""

import math
import re
import shutil
import textwrap
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from xml.etree import ElementTree

from markupsafe import Markup

from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.files import replacing
from vllm_verify.cli.terminal import table
from vllm_verify.display.html import templates_in
from vllm_verify.display.text import printable
from vllm_verify.wire.shapes import Json

HEADER = (
    *("Provider", "State", "Match", "Findings", "First token", "Tokens/s"),
    *("Tokens spent", "Error"),
)
_TEMPLATES = {".md": "report.md", ".html": "report.html", ".htm": "report.html"}
_LEAST_WIDTH = 24
_BAR_WIDTH, _BAR_NATS = 48, 3.0
_MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|&~#$]|(?<=\w):(?=//)|(?<=www)\.")
_templates = templates_in(Path(__file__).parent / "templates")


def template_for(path: Path) -> str:
    if name := _TEMPLATES.get(path.suffix.lower()):
        return name
    raise CommandError(f"Cannot write {path}: a report's name ends in .md or .html.")


@dataclass(repr=False)
class ProbeResult:
    providers: list[Json]
    """As in /api/providers, with the probe's own measurements."""
    basis: str
    """What they were compared with, in a sentence or two."""
    pictures: dict[str, Markup] = field(default_factory=dict)

    def __repr__(self) -> str:
        """The last column wraps where the terminal is narrow."""
        rows = [HEADER, *self._rows()]
        starts = list(table([[*row[:-1], "|"] for row in rows], "<" * len(HEADER)))
        indent = len(starts[0]) - 1
        width = max(shutil.get_terminal_size((999, 0)).columns - indent, _LEAST_WIDTH)
        return "\n".join(
            start[:-1] + f"\n{' ' * indent}".join(textwrap.wrap(row[-1], width))
            for start, row in zip(starts, rows, strict=True)
        )

    def _repr_html_(self) -> str:
        return self._rendered("table.html")

    def save(self, path: str | PathLike[str]) -> None:
        """Write a report, as Markdown or HTML by its extension."""
        text = self._rendered(template_for(Path(path)))
        with replacing(Path(path)) as file:
            file.write(text.encode())

    def as_junit(self) -> bytes:
        """Only `ok` passes."""
        suite = ElementTree.Element("testsuite", name="vllm-audit probe")
        for own in self.providers:
            name, why = printable(own["name"]), printable(own["why"])
            case = ElementTree.SubElement(
                suite, "testcase", classname="probe", name=name
            )
            if own["state"] != "ok":
                kind = "failure" if own["state"] in ("suspect", "fraud") else "error"
                ElementTree.SubElement(case, kind, type=own["state"], message=why)
        suite.set("tests", str(len(suite)))
        for kind in "failure", "error":
            suite.set(f"{kind}s", str(len(suite.findall(f"*/{kind}"))))
        return ElementTree.tostring(suite, "utf-8", xml_declaration=True)

    def _rows(self) -> list[list[str]]:
        return [list(map(printable, _cells(own))) for own in self.providers]

    def _rendered(self, template: str) -> str:
        return _templates.get_template(template).render(
            **vars(self),
            header=HEADER,
            rows=self._rows(),
            md=_markdown,
            bars=self._bars(),
        )

    def _bars(self) -> list[Markup]:
        """For Markdown, in which most readers drop an SVG."""
        rows = [
            [own["name"], _bar(error["error_nats"], error["lines"])]
            for own in self.providers
            for error in own["errors"][:1]
            if error["error_nats"]
        ]
        scale = [" "] * (_BAR_WIDTH + 1)
        for nats in 0, 0.1, 0.25, 0.5, 1, 2, 3:
            scale[_column(nats) : _column(nats) + len(f"{nats}")] = f"{nats}"
        lines = table([*rows, ["nats", "".join(scale)]], "<<") if rows else []
        return list(map(Markup, lines))


def _cells(own: Json) -> list[str]:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    kinds = dict.fromkeys(finding["kind"] for finding in own["findings"])
    return [
        own["name"],
        own["state"],
        shown(own["match_rate"], "{:.0%}"),
        ", ".join(kinds) or "-",
        shown(own.get("first_token_seconds"), "{:.2f} s"),
        shown(own.get("tokens_per_second"), "{:,.0f}"),
        shown(own.get("tokens_spent", {}).get("output"), "{:,}"),
        own["error_in_words"]
        or ("it failed" if own.get("problem") else "not measured"),
    ]


def _markdown(text: str) -> Markup:
    return Markup(_MARKDOWN_MARKS.sub(r"\\\g<0>", printable(text)))


def _column(nats: float) -> int:
    return round(_BAR_WIDTH * math.sqrt(min(nats / _BAR_NATS, 1)))


def _bar(error: Json, lines: Json) -> str:
    low, high = _column(error["low"]), _column(error["high"])
    marks = ["=" if low <= at <= high else "." for at in range(_BAR_WIDTH + 1)]
    marks[_column(lines["suspect_above"])] = "["
    marks[_column(lines["ok_below"])] = "]"
    marks[_column(error["estimate"])] = "O"
    return "".join(marks)
