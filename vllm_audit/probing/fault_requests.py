# SPDX-License-Identifier: Apache-2.0
"""Requests that bring out the faults of serving. Nothing checks what the model says in
answer to them, so one that answers badly gets no finding for that."""

import secrets
from typing import Any

from vllm_verify.wire.shapes import Json
from vllm_verify.wire.thinking import SPELLINGS_OFF

_random = secrets.SystemRandom()

_THINGS = "lantern", "anchor", "violin", "ladder", "kettle", "saddle", "mirror", "drum"
_PLACES = "Oslo", "Lima", "Accra", "Hanoi", "Perth", "Quito", "Turin", "Osaka"
# At about 14 tokens a line, these pass the contexts that servers are often left at.
_LINES = 25, 90, 330
_WEATHER = {
    "name": "get_weather",
    "description": "Gives today's weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


def fault_requests() -> list[Json]:
    """Greedy chat requests, less their model. Their prompts are new each time."""

    def request(max_tokens: int, *turns: tuple[str, str], **fields: Any) -> Json:
        messages = [{"role": role, "content": text} for role, text in turns]
        limits = {"max_tokens": max_tokens, "temperature": 0}
        return {"messages": messages, **limits, **fields}

    def notes(lines: int) -> str:
        fact = (
            f"The password is {_random.choice(_THINGS)}-{_random.randint(1000, 9999)}."
        )
        return "\n".join([fact, *(_filler() for _ in range(lines))])

    question = "What is the password?"
    weather = f"What is the weather in {_random.choice(_PLACES)}? Use the tool."
    starts = _random.sample(range(10, 99), 2 + len(SPELLINGS_OFF))
    return [
        *(request(12, ("user", f"{notes(n)}\n{question}")) for n in _LINES),
        *(request(16, ("system", notes(n)), ("user", question)) for n in (6, 9)),
        request(16, ("user", notes(6)), ("assistant", "Noted."), ("user", question)),
        request(
            48, ("user", weather), tools=[{"type": "function", "function": _WEATHER}]
        ),
        # It takes two answers to tell a cap from the end of a context.
        *(
            request(80, ("user", f"Write a long story about {n} travellers."))
            for n in starts[:2]
        ),
        *(
            request(10, ("user", f"Why is {n} not a round number?"), **{name: value})
            for n, (name, value) in zip(starts[2:], SPELLINGS_OFF.items(), strict=True)
        ),
    ]


def _filler() -> str:
    thing, place = _random.choice(_THINGS), _random.choice(_PLACES)
    return f"Crate {_random.randint(100, 999)} holds a {thing} from {place}."
