# SPDX-License-Identifier: Apache-2.0
"""Where a grammar could not have changed a draw, as far as text alone shows it."""

import json
import math
import re
import time
from contextlib import suppress
from typing import Any

import numpy as np
import regex

# Each dialect of grammar takes these for what they are.
_PLAIN = re.compile(r"[ !#-\[\]-~]+")
_LIMITS_STRINGS = re.compile(r'"(enum|const|pattern|format|m..Length|\$ref)"')
_MARKUP = re.compile(r"[<{\[](?!/?think)")
_PATIENCE_SECONDS = 2
_LONGEST_PATTERN = 10**6


def surely_allowed(
    grammar: dict[str, Any], texts: list[str], rivals: list[list[str]]
) -> np.ndarray:
    """[n, 1 + width] Whether the grammar allows each token, and each rival."""
    rows = [[text, *others] for text, others in zip(texts, rivals, strict=True)]
    allowed = np.array([[bool(_PLAIN.fullmatch(t)) for t in row] for row in rows])
    kinds = {name for name, value in grammar.items() if value}
    if kinds in ({"json"}, {"json_object"}):
        if not _LIMITS_STRINGS.search(json.dumps(grammar).replace("\\", "")):
            return allowed & _in_string_values(texts)[:, None]
    elif kinds == {"regex"}:
        return allowed & _continues(str(grammar["regex"]), rows)
    return np.zeros_like(allowed)


def before_markup(texts: list[str]) -> np.ndarray:
    """[n] A tool call's grammar holds only once something has opened the call."""
    return np.cumsum([not text or bool(_MARKUP.search(text)) for text in texts]) == 0


def _in_string_values(texts: list[str]) -> np.ndarray:
    found, in_string, is_value, is_escaped, last = [], False, False, False, ""
    for text in texts:
        found.append(in_string and is_value and not is_escaped)
        for character in text:
            if character == '"' and not is_escaped:
                in_string, is_value = not in_string, last == ":"
            is_escaped = in_string and character == "\\" and not is_escaped
            last = last if character.isspace() else character
    return np.array(found)


def _continues(pattern: str, rows: list[list[str]]) -> np.ndarray:
    allowed = np.zeros((len(rows), len(rows[0])), dtype=bool)
    deadline, so_far = time.monotonic() + _PATIENCE_SECONDS, ""
    # Compiling has no timeout, and writes out each repeat.
    repeats = re.findall(r"\{(\d{0,9})", pattern)
    copies = math.prod(max(int(least or 1), 1) for least in repeats)
    if copies * len(pattern) > _LONGEST_PATTERN:
        return allowed
    # What is left when it gives up stays excused.
    with suppress(regex.error, TimeoutError, RecursionError, OverflowError):
        match = regex.compile(pattern, regex.ASCII).fullmatch
        for index, (token, *rivals) in enumerate(rows):
            if (left := deadline - time.monotonic()) <= 0:
                break
            for column, text in enumerate((token, *rivals)):
                # An engine may skip ahead over forced text, in tokens of its choice.
                overlaps = text != token and (
                    text.startswith(token) or token.startswith(text)
                )
                found = match(so_far + text, partial=True, timeout=left / len(rows[0]))
                allowed[index, column] = bool(found) and not overlaps
            so_far += token
    return allowed
