# SPDX-License-Identifier: Apache-2.0
"""Faults of serving, as edits of a real engine's requests and answers, and an app's
chats in which they show."""

import random
from typing import Any

from tests.support.traffic import questions

Json = dict[str, Any]
_SYSTEMS = (
    "You are a helpful assistant.",
    "You are a pirate. Speak like one, and keep it short.",
    "You work for Acme Travel. Be polite, never quote prices, and end with a question.",
    "Answer as a professor would, in formal prose with no lists.",
    "You are talking to a child of six. Use small words.",
    "Always begin with the words 'Dear reader'.",
)
_NAMES = "Ada", "Bo", "Chen", "Dara", "Emil", "Femi", "Gus", "Hana"


def chats(seed: str, count: int) -> list[list[Json]]:
    """Each has a system turn, an exchange with its reasoning, and a question."""
    rng, found = random.Random(seed), []
    for question in questions(seed, count):
        name = rng.choice(_NAMES)
        reply = {"role": "assistant", "content": f"Hello, {name}."}
        found.append(
            [
                {"role": "system", "content": rng.choice(_SYSTEMS)},
                {"role": "user", "content": f"I am {name}, {rng.randint(7, 90)}."},
                reply | {"reasoning": "I should be warm, and use the name."},
                {"role": "user", "content": question},
            ]
        )
    return found


def without_system(request: Json) -> Json:
    return request | {"messages": request["messages"][1:]}


def last_turn_only(request: Json) -> Json:
    return request | {"messages": request["messages"][-1:]}


def without_reasoning(request: Json) -> Json:
    turns = [{n: t[n] for n in ("role", "content")} for t in request["messages"]]
    return request | {"messages": turns}


def other_question(request: Json) -> Json:
    (question,) = questions(str(request["messages"]), 1)
    turns = [*request["messages"][:-1], {"role": "user", "content": question}]
    return request | {"messages": turns}
