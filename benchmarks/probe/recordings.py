# SPDX-License-Identifier: Apache-2.0
"""What real engines answer, recorded once, so that many runs can be drawn from it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cheats.recordings import cached
from benchmarks.scoreboard.engines import Engine, LlamaCpp, Vllm, prefill
from tests.support.cheats.models import tokenizer
from tests.support.servers import LARGER_MODEL as SOLD
from tests.support.servers import SMALL_MODEL, Json, Server
from vllm_verify.references.own_prompts import make_prompt

HONEST, CHEAT, SMALLER = ("llama-f16", "llama-q8_0"), "llama-q4_0", "llama-135m"
_ENGINES: dict[str, Engine] = {
    "reference": Vllm(SOLD, "bfloat16"),
    **{f"llama-{k.lower()}": LlamaCpp(SOLD, k) for k in ("F16", "Q8_0", "Q4_0")},
    SMALLER: LlamaCpp(SMALL_MODEL, "F16"),
}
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

    def scored(self, engine: str) -> list[tuple[list[int], list[dict[int, float]]]]:
        """For each greedy text: its tokens, and the reference's lists."""

        def score() -> Iterator[tuple[list[int], list[dict[int, float]]]]:
            texts = [text_of(answer) for answer in self.greedy(engine)]
            with self._serving("reference") as server:
                for question, text in zip(self.questions, texts, strict=True):
                    if tokens := tokenizer().encode(text, add_special_tokens=False):
                        yield tokens, prefill(server, question["messages"], tokens, 5)

        return cached(self.cache, f"scores of {engine}", score)

    def _ask(self, engine: str, questions: list[Json], fields: Json) -> list[Json]:
        own = fields | {"model": SOLD, "max_tokens": TOKENS}
        with self._serving(engine) as server:
            return server.chat_all([question | own for question in questions], 16)

    def _serving(self, engine: str) -> AbstractContextManager[Server]:
        return _ENGINES[engine].serve(SOLD, self.cache)


def text_of(answer: Json) -> str:
    return answer["choices"][0]["message"]["content"]
