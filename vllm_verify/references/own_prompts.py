# SPDX-License-Identifier: Apache-2.0
"""Prompts for probes, baselines and spot checks. They vary, so that no list holds them
all, and so that their answers begin in many ways."""

import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cache
from string import Formatter

from vllm_verify.wire.request import PROMPT_FIELDS
from vllm_verify.wire.shapes import Json

_random = secrets.SystemRandom()

_TASKS = (
    "Write a story about {a} and {b}.",
    "Explain to {who} what {a} has to do with {b}.",
    "Draft an email to {who} about {a} in {place}.",
    "Give {n} ideas for a talk on {a} in {place}, with a sentence on each.",
    "What would {who} get wrong about {a}, and why?",
    "Write a {code} function that models {a} for {who}.",
    "Invent a dialogue in which {who} argues about {a}.",
    "Compare {a} with {b} in {n} points.",
    "Plan a {n}-day course on {a} for {who}.",
    "Describe {a} as {who} would see it in {year}.",
    "Write a headline and a first paragraph on {a} in {place}.",
    "Is {a} more important to {place} than {b}? Take a side.",
    "Write a story that begins with {who} in {place}, in {year}.",
    "Write a short poem on {a}, for {who}.",
    "Name a shop in {place} that is inspired by {a}, and give it a slogan.",
    "My {code} program about {a} fails on line {number}. Where do I start?",
    "What should {who} ask first about {a}?",
    "Estimate what {a} costs {place} in {n} years. Show your steps.",
    "If {n} people share {number} hours of work on {a}, how should they split it?",
    "Write a review of a film about {a}, as {who} would.",
    "Tell a joke about {a} and {who}.",
    "Which matters more after {n} years, {a} or {b}?",
    "Write a diary entry by {who} in {place}, on the day of {a}.",
    "Suggest a table for a database of {a} in {place}.",
    "Warn {who} about {a} in a text message.",
    "Define {a} without the usual words, then link it to {b}.",
    "How did {a} change {place} around {year}?",
    "Answer in {language}: why would {who} care about {a}?",
    "Write a quiz question on {a} for {who}, with {n} options.",
    "Someone says that {a} causes {b}. Reply to them.",
    "Write the first line of a speech on {a}, to be given in {place}.",
    "Give {who} one piece of advice on {a} and one on {b}.",
)
_TOPICS = (
    *("tide pools", "a failing bakery", "orbital debris", "medieval trade", "insomnia"),
    *("a chess prodigy", "soil erosion", "street markets", "a broken lift", "radio"),
    *("bird migration", "compound interest", "a flooded library", "folk music", "salt"),
    *("database indexes", "a mountain rescue", "tax reform", "glassblowing", "ferries"),
    *("beekeeping", "a postal strike", "vaccines", "night trains", "an old map", "fog"),
    *("jury service", "solar panels", "a lost violin", "rice farming", "encryption"),
    *("a village fair", "rent control", "coral reefs", "marathons", "a power cut"),
)
_SLOTS: dict[str, Sequence[object]] = {
    "who": (
        *("a nurse", "a ten-year-old", "a retired pilot", "my landlord", "a historian"),
        *("a new colleague", "a farmer", "a sceptical investor", "a poet", "a plumber"),
        *("a judge", "my grandmother", "a taxi driver", "a student", "a chef", "a spy"),
    ),
    "place": (
        *("Lagos", "Norway", "Osaka", "Peru", "Cairo", "Quebec", "Kerala", "Glasgow"),
        *("Texas", "Hanoi", "Sicily", "Nairobi", "Tasmania", "Warsaw", "Havana"),
    ),
    "code": ("Python", "JavaScript", "Rust", "Go", "C", "SQL", "Java"),
    "language": ("French", "German", "Spanish", "Italian", "Portuguese", "Dutch"),
    "n": range(3, 10),
    "number": range(12, 900),
    "year": range(1850, 2150),
}
_MANNERS = (
    *("", "", "", " Be specific.", " Keep it informal.", " Take your time."),
    *(" Thanks!", " No preamble.", " Surprise me.", " Be brief.", " Use plain words."),
)
# What else one of our requests may have that is no number or switch.
_LABELS = "model", "provider", "inference_id", "profile", "include", "stream_options"


def make_prompt() -> str:
    slots = {name: _random.choice(values) for name, values in _SLOTS.items()}
    slots["a"], slots["b"] = _random.sample(_TOPICS, 2)
    return _random.choice(_TASKS).format_map(slots) + _random.choice(_MANNERS)


def make_question() -> Json:
    return {"messages": [{"role": "user", "content": make_prompt()}]}


def is_own_request(request: Json) -> bool:
    """Whether its only text is a prompt of ours, so that it has none of a user."""
    texts = {
        name: value
        for name, value in request.items()
        if name not in _LABELS and not isinstance(value, int | float | None)
    }
    if len(texts) != 1 or not texts.keys() <= {*PROMPT_FIELDS}:
        return False
    match [*texts.values()]:
        case [str(text)]:
            return bool(_any_prompt().fullmatch(text))
        case [[{"role": "user", "content": str(text)} as turn]] if len(turn) == 2:
            return bool(_any_prompt().fullmatch(text))
    return False


@cache
def _any_prompt() -> re.Pattern[str]:
    def one_of(values: Iterable[object]) -> str:
        return f"(?:{'|'.join(re.escape(str(value)) for value in values)})"

    slots = _SLOTS | {"a": _TOPICS, "b": _TOPICS}
    tasks = (
        "".join(
            re.escape(text) + (one_of(slots[name]) if name else "")
            for text, name, _, _ in Formatter().parse(task)
        )
        for task in _TASKS
    )
    return re.compile(f"(?:{'|'.join(tasks)}){one_of(_MANNERS)}")
