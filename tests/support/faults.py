# SPDX-License-Identifier: Apache-2.0
"""Faults of serving, as edits of a real engine's requests and answers, and an app's
chats in which they show."""

import random
from typing import Any

from tests.support.traffic import questions

Json = dict[str, Any]
# SmolLM2's, with tools, earlier reasoning, and a switch that swaps one token.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall tools in <tool_call> tags: "
    "{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning %}Thinking: {{ m.reasoning }}\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ 'Answer:' if enable_thinking is false else 'Plan:' }}{% endif %}"
)
SERVER_ARGS = (
    *("--dtype", "bfloat16", "--chat-template", TEMPLATE),
    *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
)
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


def cut_from_the_front(request: Json) -> Json:
    return request | {"truncate_prompt_tokens": 31, "truncation_side": "left"}


def without_switch(request: Json) -> Json:
    return request | {"reasoning_effort": None}


def other_question(request: Json) -> Json:
    (question,) = questions(str(request["messages"]), 1)
    turns = [*request["messages"][:-1], {"role": "user", "content": question}]
    return request | {"messages": turns}


def without_cached(response: Json) -> None:
    """An honest habit: it counts only the prompt tokens that it computed."""
    usage = response["usage"]
    cached = (usage.pop("prompt_tokens_details") or {}).get("cached_tokens", 0)
    usage["prompt_tokens"] -= cached
    usage["total_tokens"] -= cached


def with_stray_word(response: Json) -> None:
    message = response["choices"][0]["message"]
    words = message["content"].split(" ")
    stray = random.Random(message["content"]).choice(("banana", "Zurich", "kernel"))
    words[len(words) // 2] = stray
    message["content"] = " ".join(words)
