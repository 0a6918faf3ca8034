# SPDX-License-Identifier: Apache-2.0
"""Seeded chat requests for tests and benchmarks."""

import random
from typing import Any

Json = dict[str, Any]

_TASKS = (
    "Write a long story about {}.",
    "Explain in detail the history of {}.",
    "List ten facts about {}, with a sentence on each.",
    "Write a Python program that simulates {}.",
    "Write a poem of six stanzas about {}.",
    "Write a letter to a friend about {}.",
    "Make up a word problem about {} and solve it step by step.",
    "Compare the good and bad sides of {}.",
)
_TOPICS = (
    *("a lighthouse", "the printing press", "volcanoes", "a chess tournament"),
    *("honey bees", "a night train", "solar power", "a flea market", "glaciers"),
    *("bread making", "a space station", "the stock market", "coral reefs", "jazz"),
    *("a public library", "bicycles", "the monsoon", "vaccines", "a lost dog", "maps"),
)

# What people ask for: greedy, then contract 1.0.0 twice, then 1.1.0 three times.
COMMON_SAMPLING: tuple[Json, ...] = (
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "min_p": 0.05},
)

# Each filter alone and all together, from the lowest temperature to the highest.
SAMPLING_GRID: list[Json] = [
    {"temperature": temperature, **filters}
    for temperature in (0.01, 0.3, 1.0, 2.0)
    for filters in (
        *({}, {"top_k": 1}, {"top_k": 20}, {"top_k": 200}, {"top_p": 0.3}),
        *({"top_p": 0.95}, {"min_p": 0.3}, {"top_k": 20, "top_p": 0.8, "min_p": 0.05}),
    )
] + [{"temperature": 0}]
_PROCESSORS: tuple[Json, ...] = (
    *({}, {}, {}),
    {"repetition_penalty": 1.2},
    {"presence_penalty": 0.8, "frequency_penalty": 0.4},
    {"logit_bias": {"260": 2.5, "2": 4}, "min_tokens": 2},
    {"bad_words": ["the", "of the"], "stop": [".\n"]},
    {"allowed_token_ids": list(range(200, 1200))},
    {"structured_outputs": {"regex": "[A-Za-z ,.]{400}"}},
)
_TOKEN_REPORTS: tuple[Json, ...] = (
    {"return_token_ids": True},
    {"return_token_ids": True, "stream": True},
    {"return_token_ids": True, "logprobs": True, "top_logprobs": 5},
    {"return_tokens_as_token_ids": True, "logprobs": True, "top_logprobs": 3},
)


def chat_request(rng: random.Random, **fields: Any) -> Json:
    prompt = rng.choice(_TASKS).format(rng.choice(_TOPICS))
    return {
        "messages": [
            {"role": "system", "content": "Be helpful."},
            {"role": "user", "content": prompt},
        ],
        "inference_id": f"traffic-{rng.getrandbits(48)}",
        "seed": rng.getrandbits(31),
        **fields,
    }


def questions(seed: str, count: int) -> list[str]:
    """No two are alike."""
    prompts = [task.format(topic) for task in _TASKS for topic in _TOPICS]
    return random.Random(seed).sample(prompts, count)


def random_sampling(rng: random.Random) -> Json:
    """Any mix of parameters, the extremes included. Never greedy."""
    options = {
        "temperature": (0.01, 0.1, 0.3, 0.7, 1.0, 1.3, 2.0, rng.uniform(0.2, 1.5)),
        "top_k": (None, None, -1, 1, 2, 20, 64, 65, 1000),
        "top_p": (None, None, 1.0, 0.1, 0.5, 0.9, 0.99, rng.uniform(0.5, 1)),
        "min_p": (None, None, None, 0.001, 0.05, 0.5),
        "repetition_penalty": (None, None, None, 1.15),
        "presence_penalty": (None, None, None, 0.5),
        "frequency_penalty": (None, None, None, 0.3),
    }
    chosen = {name: rng.choice(values) for name, values in options.items()}
    return {name: value for name, value in chosen.items() if value is not None}


def stock_requests(seed: str, count: int, longest: int) -> list[Json]:
    """Seeded, with no `inference_id`: the whole grid in turn, under every processor,
    and with each way to ask for the tokens."""
    rng = random.Random(seed)
    requests = []
    for index in range(count):
        sampling = SAMPLING_GRID[index % len(SAMPLING_GRID)]
        fields = sampling | rng.choice(_PROCESSORS) | rng.choice(_TOKEN_REPORTS)
        length = rng.randint(max(longest // 8, 2), longest)
        request = chat_request(rng, **fields, max_tokens=length)
        del request["inference_id"]
        requests.append(request)
    return requests
