# SPDX-License-Identifier: Apache-2.0
"""Shows text that others wrote, without letting it steer the display."""

import re
from datetime import UTC, datetime
from functools import cache

# Controls, line separators, marks that reorder text, and lone surrogates.
_UNSAFE = r"\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def printable(text: str, keep: str = "") -> str:
    """Spell out unsafe characters as escapes, except those in `keep`."""
    if text.isprintable():
        return text
    return _unsafe(keep).sub(lambda found: ascii(found[0])[1:-1], text)


@cache
def _unsafe(keep: str) -> re.Pattern[str]:
    return re.compile(f"[{_UNSAFE}]" + "".join(f"(?<!{re.escape(c)})" for c in keep))


def when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
