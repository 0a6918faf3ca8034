# SPDX-License-Identifier: Apache-2.0
"""Which tokens of an answer with tool calls can be judged."""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.layout import Layout, TextSpan
from vllm_verify.references import Vocabulary
from vllm_verify.scores.lists import Lists

# These end no value and escape nothing, in any format of calls.
_PLAIN = {
    "string": re.compile(r'[^"<\\\x00-\x1f\ufffd]+'),
    "number": re.compile(r"[0-9]+"),
}
_LIMITS = re.compile(
    r'"(enum|const|pattern|format|m..Length|\$ref|\w*[mM]..imum|multipleOf)"'
)
# Markup that is further behind the likeliest token was perhaps written otherwise.
_PLAUSIBLE_NATS, _PLAUSIBLE_NATS_A_DEGREE = 1, 4

Allows = Callable[[str, str], bool]
"""Whether a token's text may follow a span's text so far."""


async def allowed_in_calls(
    layout: Layout, constraints: Constraints, ids: np.ndarray, vocabulary: Vocabulary
) -> np.ndarray:
    """[n, 1 + width] An engine may hold a call to its tool's schema, and not say so.
    These entries of its names and values are allowed by any such grammar."""
    allowed = np.zeros(ids.shape, dtype=bool)
    rows = np.flatnonzero(layout.is_in("name", "string", "number")[: len(ids)])
    known = np.unique(ids[rows].clip(min=0)).tolist()
    texts = dict(zip(known, await vocabulary.texts(known), strict=True))
    rules = {o: _rule(layout.spans[o], constraints) for o in set(layout.owners[rows])}
    for row in rows:
        span = layout.spans[owner := layout.owners[row]]
        (allows, is_narrow), start = rules[owner], layout.starts[row]
        so_far = layout.text[span.start if is_narrow else start - 1 : start]
        # Little of what a list leaves out is allowed there, so a rank says nothing.
        if not is_narrow or ids[row, 0] in ids[row, 1:]:
            allowed[row] = [t >= 0 and allows(so_far, texts[t]) for t in ids[row]]
    return allowed


def first_doubtful(
    layout: Layout, lists: Lists, temperature: float, is_as_billed: bool
) -> int:
    """The token of a rebuilt answer from which it may differ from the model's.

    That is the first call, unless it has as many tokens as were billed. Then it is
    markup that the model would hardly have written, such as a key that a gateway has
    moved. Where a text ends is the model's own choice, so that is not held against it.
    """
    count = len(lists)
    after_prose = max((s.end for s in layout.spans if s.kind == "prose"), default=0)
    is_call = (layout.starts[:count] >= after_prose) & layout.has_calls
    if not is_as_billed:
        return int(np.argmax([*is_call, True]))
    is_markup = layout.owners[:count] < 0
    is_inside = is_call & is_markup & np.r_[False, is_markup[:-1]]
    behind = lists.logprobs[:, 0] - lists.token_at_most()
    limit = _PLAUSIBLE_NATS + _PLAUSIBLE_NATS_A_DEGREE * temperature
    return int(np.argmax([*(is_inside & (behind > limit)), True]))


def _rule(span: TextSpan, constraints: Constraints) -> tuple[Allows, bool]:
    """With whether it allows only a few tokens."""
    if span.kind == "name":  # A forced choice may leave only one.
        names = [] if constraints.structured_outputs else list(constraints.tools)
        return _one_of(names), True
    schema = constraints.tools.get(span.tool)
    rest = dict(schema) if isinstance(schema, dict) else {}
    rest.pop("$defs", None)
    properties = rest.pop("properties", None)
    own = properties.get(span.parameter) if isinstance(properties, dict) else None
    if not _LIMITS.search(json.dumps([own, rest])):
        plain = _PLAIN[span.kind].fullmatch
        return lambda so_far, text: so_far != "\\" and bool(plain(text)), False
    choices = own.get("enum") if isinstance(own, dict) else None
    return _one_of(choices if isinstance(choices, list) else []), True


def _one_of(choices: list[Any]) -> Allows:
    words = [choice for choice in choices if isinstance(choice, str)]

    def allows(so_far: str, text: str) -> bool:
        return bool(text) and any(word.startswith(so_far + text) for word in words)

    return allows
