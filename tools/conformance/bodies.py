# SPDX-License-Identifier: Apache-2.0
"""The honest bodies that the document vectors start from, and paths into them."""

from tests.support.documents import UNLISTED, Json, edited, honest_body, streamed

Table = dict[str, dict[str, tuple[Json | bytes, str]]]
"""outcome -> name -> (body, cause)"""

CHOICE = "response.choices.0"
MESSAGE = f"{CHOICE}.message"
ARTIFACT = f"{CHOICE}.artifact"
SAMPLING = f"{ARTIFACT}.sampling"
POSITION = f"{ARTIFACT}.positions.1"
USAGE = "response.usage"

REFUSED = "refused"

PLAIN = honest_body()
WITH_TAIL = honest_body(temperature=1.0, top_p=0.9)
GREEDY = honest_body(temperature=0)
STREAM = streamed(PLAIN)
LARGE_SEED = honest_body(seed=2**53 + 1)
WITH_CALLS = edited(
    PLAIN,
    {
        f"{MESSAGE}.reasoning": "Hm \U0001f914",
        f"{MESSAGE}.tool_calls": [
            {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
            {"function": {"name": "time", "arguments": "{}"}},
        ],
    },
)
SWAPPED = edited(PLAIN, {f"{POSITION}.token": UNLISTED})
PIN = {"profile": "ab" * 32}
