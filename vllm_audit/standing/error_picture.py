# SPDX-License-Identifier: Apache-2.0
"""A provider's error against its two lines, as an SVG that needs no stylesheet."""

import math
from pathlib import Path

from markupsafe import Markup

from vllm_audit.standing.summary import Summary
from vllm_verify.display.html import templates_in

# One scale for all, so that the pictures of two providers can be compared.
_MOST_NATS = 3.0
_LEFT, _WIDTH = 5, 290
_templates = templates_in(Path(__file__).parent / "templates")


def error_picture(summary: Summary, model: str | None = None) -> Markup:
    """Of that model, or else of the leading one. Empty while no error is known."""
    ledger = summary.standing.ledger
    record = ledger.leading_model if model is None else ledger.models.get(model)
    if record is None or record.error is None:
        return Markup()
    state = {"is_ok": ledger.is_ok(record), "is_fraud": summary.state == "fraud"}
    template = _templates.get_template("error.svg")
    return Markup(template.render(state, record=record, x=_x))


def _x(nats: float) -> float:
    """By the square root, which leaves room for the small errors of honest servers."""
    return round(_LEFT + _WIDTH * math.sqrt(min(nats / _MOST_NATS, 1)), 1)
