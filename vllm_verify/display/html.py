# SPDX-License-Identifier: Apache-2.0
"""Templates in which every value stays text."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from vllm_verify.display import shading
from vllm_verify.display.text import counted, printable


def templates_in(folder: Path) -> jinja2.Environment:
    """They can also use the shared ones."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).parent / "templates"]),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters["counted"] = counted
    templates.globals["scoring"] = shading
    return templates


def _visible(value: Any) -> Any:
    """Applied to all that a template prints, before it is escaped."""
    if isinstance(value, Markup):
        return value
    return printable(str(value).replace("\r\n", "\n"), keep="\n\t")
