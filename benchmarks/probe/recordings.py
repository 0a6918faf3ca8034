# SPDX-License-Identifier: Apache-2.0
"""What real engines answer, recorded once, so that many runs can be drawn from it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.cheats.recordings import cached
from benchmarks.precisions.engines import ENGINES, REFERENCE, SOLD
from tests.support.servers import Json, Server
from vllm_verify.references.own_prompts import make_prompt

HONEST, CHEAT, SMALLER = ("llama-f16", "llama-q8_0"), "llama-q4_0", "llama-135m"
PROMPTS, TOKENS = 240, 24
SAMPLED_PROMPTS, SAMPLES = 10, 32


@dataclass
class Recordings:
    """Each is made the first time that it is asked for."""

    cache: Path

    @property
    def questions(self) -> list[Json]:
        def make() -> Iterator[Json]:
            for text in dict.fromkeys(make_prompt() for _ in range(PROMPTS)):
                yield {"messages": [{"role": "user", "content": text}]}

        return cached(self.cache, "questions", make)

    def greedy(self, engine: str) -> list[Json]:
        fields = {"temperature": 0, "logprobs": True, "top_logprobs": 5}
        ask = partial(self._ask, engine, self.questions, fields)
        return cached(self.cache, f"greedy answers of {engine}", ask)

    def sampled(self, engine: str) -> list[Json]:
        """SAMPLES rounds of the first few questions."""
        fields = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}
        questions = self.questions[:SAMPLED_PROMPTS] * SAMPLES
        ask = partial(self._ask, engine, questions, fields)
        return cached(self.cache, f"sampled answers of {engine}", ask)

    def scored(self, engine: str) -> list[tuple[list[int], list[int], list[Json]]]:
        """For each greedy text: the prompt, its tokens, and the reference's lists."""

        def score() -> Iterator[tuple[list[int], list[int], list[Json]]]:
            tokenizer = AutoTokenizer.from_pretrained(SOLD)
            texts = [text_of(answer) for answer in self.greedy(engine)]
            with self._serving("reference") as server:
                for question, text in zip(self.questions, texts, strict=True):
                    body = question | {"model": SOLD}
                    prompt = server.post("/tokenize", body).json()["tokens"]
                    tokens = tokenizer.encode(text, add_special_tokens=False)
                    request = {"prompt": prompt + tokens, "prompt_logprobs": 5}
                    (choice,) = server.chat(request | {"max_tokens": 1})["choices"]
                    yield prompt, tokens, choice["prompt_logprobs"]

        return cached(self.cache, f"scores of {engine}", score)

    def _ask(self, engine: str, questions: list[Json], fields: Json) -> list[Json]:
        own = fields | {"model": SOLD, "max_tokens": TOKENS}
        with self._serving(engine) as server:
            return server.chat_all([question | own for question in questions], 16)

    def _serving(self, engine: str) -> AbstractContextManager[Server]:
        return ENGINES.get(engine, REFERENCE).serve(self.cache)


def text_of(answer: Json) -> str:
    return answer["choices"][0]["message"]["content"]
