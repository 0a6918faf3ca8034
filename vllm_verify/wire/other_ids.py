# SPDX-License-Identifier: Apache-2.0
"""Finds token ids where other engines than vLLM put them."""

import re
from collections import defaultdict
from typing import Any

from vllm_verify.wire.document import MAX_POSITIONS
from vllm_verify.wire.request import as_integer
from vllm_verify.wire.shapes import Json, column

NAME_OF_IDS = re.compile(r"(?!prompt|input)(\w+_)?(token|output)_ids?")
"""Such as SGLang's `response_token_ids`, or Together's `token_id`."""


def answer_ids(choices: list[Json]) -> list[int]:
    """The longest list under such a name, in the choice or in one of its objects."""
    found: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for choice in choices:
        for place, part in ("", choice), *choice.items():
            for name in part if isinstance(part, dict) else ():
                if (value := part[name]) is not None and NAME_OF_IDS.fullmatch(name):
                    found[place, name] += value if isinstance(value, list) else [value]
    return max(map(_as_ids, found.values()), key=len, default=[])


def prompt_ids_in(choices: list[Json]) -> list[Any]:
    """SGLang and Fireworks have them in the choice."""
    lists = (v for v in column(choices, "prompt_token_ids") if isinstance(v, list))
    return list(filter(None, map(_as_ids, lists)))


def _as_ids(values: list[Any]) -> list[int]:
    """None at all, unless each is one."""
    ids = [t for t in map(as_integer, values) if t is not None and 0 <= t < 2**32]
    return ids if len(values) == len(ids) <= MAX_POSITIONS else []
