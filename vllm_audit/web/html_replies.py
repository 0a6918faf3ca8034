# SPDX-License-Identifier: Apache-2.0
"""Makes a reply of a template. No page may load or run anything but our one script."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from aiohttp import web
from markupsafe import Markup

from vllm_audit.standing.error_picture import error_picture
from vllm_audit.standing.validator_advice import explain
from vllm_audit.web import glossary, odds, substitutes, wording
from vllm_audit.web.headline import next_step
from vllm_verify.display.html import templates_in
from vllm_verify.display.text import when

_FOLDER = Path(__file__).parent / "templates"
_SCRIPT = (_FOLDER / "live.js").read_text(encoding="utf-8")
# By its hash and not by 'self', since providers' replies come from this origin too.
_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; "
    f"img-src data:; script-src 'sha256-{_HASH}'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_templates = templates_in(_FOLDER)
_templates.filters.update(when=when, ago=wording.ago, commas="{:,}".format)
_templates.globals.update(explain=explain, next_step=next_step, substitutes=substitutes)
_templates.globals.update(error_picture=error_picture)
_templates.globals.update(
    wording=wording, odds=odds, terms=glossary, script=Markup(_SCRIPT)
)


def page(name: str, /, status: int = 200, **values: Any) -> web.Response:
    html = _templates.get_template(name).render(values)
    return web.Response(
        status=status, text=html, content_type="text/html", headers=HEADERS
    )


def problem_page(
    status: int, title: str, message: str, is_live: bool = False
) -> web.Response:
    return page("problem.html", status, title=title, message=message, is_live=is_live)
