# SPDX-License-Identifier: Apache-2.0
"""Prompts for probes and spot checks. They vary, so that no list holds them all."""

import secrets
from typing import Any

_random = secrets.SystemRandom()

_TASKS = (
    "Write a story about {0} and {1}.",
    "Explain to {2} what {0} has to do with {1}.",
    "Draft an email to {2} about {0}.",
    "Give {3} ideas for a talk on {0}, with a sentence on each.",
    "What would {2} get wrong about {0}, and why?",
    "Write a Python function that models {0}, and explain it.",
    "Invent a dialogue in which {2} argues about {1}.",
    "Compare {0} with {1} in {3} points.",
    "Plan a {3}-day course on {0} for {2}.",
    "Describe {0} as {2} would see it in {4}.",
)
_TOPICS = (
    *("tide pools", "a failing bakery", "orbital debris", "medieval trade", "insomnia"),
    *("a chess prodigy", "soil erosion", "street markets", "a broken lift", "radio"),
    *("bird migration", "compound interest", "a flooded library", "folk music", "salt"),
    *("database indexes", "a mountain rescue", "tax reform", "glassblowing", "ferries"),
)
_PEOPLE = (
    *("a nurse", "a ten-year-old", "a retired pilot", "my landlord", "a historian"),
    *("a new colleague", "a farmer", "a sceptical investor", "a poet", "a plumber"),
)
_MANNERS = "", "", " Be specific.", " Keep it informal.", " Take your time.", " Thanks!"


def make_prompt() -> str:
    values = *_random.sample(_TOPICS, 2), _random.choice(_PEOPLE), _random.randint(3, 9)
    task = _random.choice(_TASKS).format(*values, _random.randint(1850, 2150))
    return task + _random.choice(_MANNERS)


def make_request(model: str, max_tokens: int) -> dict[str, Any]:
    return {
        "model": model,
        "messages": [{"role": "user", "content": make_prompt()}],
        "max_tokens": max_tokens,
        # Greedy answers are the best evidence against a provider that ignores seeds.
        "temperature": _random.choice((0, 0, 0.7, 1.0)),
        "top_p": 1.0,
    }
