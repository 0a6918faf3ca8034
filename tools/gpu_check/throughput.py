# SPDX-License-Identifier: Apache-2.0
"""Serving beside stock vLLM, which is this build with the flag off."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.tables import print_table
from tests.support.servers import CHAT, Server
from tests.support.traffic import Json
from tools.gpu_check.answers import alike
from tools.gpu_check.load import post_all
from tools.gpu_check.model import Size

_FLAT: Json = {"temperature": 1.0}
TOP_P: Json = {"temperature": 1.0, "top_p": 0.95}
_TOP_K: Json = {"temperature": 0.7, "top_k": 20}
_STREAM: Json = {"stream": True}
STOCK: Json = {"inference_id": None}


class Case(NamedTuple):
    name: str
    fields: Json
    is_alone: bool = False


MAIN_CASES = Case("temperature 1", _FLAT), Case("temperature 0.7, top_k 20", _TOP_K)
ALL_CASES = (
    *MAIN_CASES,
    Case("temperature 1, top_p 0.95", TOP_P),
    Case("streamed, temperature 1", _STREAM | _FLAT),
    Case("streamed, top_k 20", _STREAM | _TOP_K),
    Case(
        "streamed, top_k 20, `top_logprobs: 5` on both",
        _STREAM | _TOP_K | {"logprobs": True, "top_logprobs": 5},
    ),
    Case("one stream alone, top_p 0.95", _STREAM | TOP_P, is_alone=True),
    Case("temperature 1, no `inference_id` on either", _FLAT | STOCK),
)


class Rate(NamedTuple):
    tokens_a_second: float
    api_us: float


def rate_of(server: Server, size: Size, case: Case, more: Json) -> Rate:
    count, fields = 1 if case.is_alone else size.batch, case.fields | more
    post_all(server, CHAT, alike(count, 4, fields), count)  # To compile kernels.
    requests = alike(count, size.length, fields)
    waves = [post_all(server, CHAT, requests, count)[:2] for _ in range(size.rounds)]
    seconds, api_seconds = map(sum, zip(*waves, strict=True))
    tokens = size.rounds * count * size.length
    return Rate(tokens / seconds, api_seconds / tokens * 1e6)


def compare(cases: Sequence[Case], stock: list[Rate], ours: list[Rate]) -> list[float]:
    """Print their table, and return the ratios."""
    rows, ratios = [], []
    for case, peer, rate in zip(cases, stock, ours, strict=True):
        ratios.append(rate.tokens_a_second / peer.tokens_a_second)
        api = f"{peer.api_us:.0f}, {rate.api_us:.0f}"
        rows.append(
            (case.name, f"{peer.tokens_a_second:,.0f}", f"{ratios[-1]:.0%}", api)
        )
    header = "Requests", "Stock tokens/s", "Ours", "API µs a token, stock and ours"
    print_table(header, rows)
    return ratios


def span(ratios: Sequence[float]) -> str:
    return f"{min(ratios):.0%} to {max(ratios):.0%}"
