# SPDX-License-Identifier: Apache-2.0
"""The lineup's figures, on held-out answers."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.lineup.runs import Answer, shuffled, tokens_until_named
from benchmarks.lineup.scenes import Errors, redrawn, scene_of, shortened
from benchmarks.lineup.texts import LEVELS, SUSPECTS, TEMPERATURES, Text, texts_of
from benchmarks.tables import print_table
from vllm_verify.judging.lineup_control import control_of
from vllm_verify.result import Control

Row = list[Any]
QUIET, LOUD = LEVELS
EVIDENCE = "tokens", "seed", "logprobs"
_RUNS, _TOKENS = 100, 10_000
_NOISES_A_TEXT, _DRAWS_A_TEXT, _SHORT = 3, 5, 16
_WARM = {"temperature": 0.7}
# Name -> the noise of the provider, the reference and the suspects; what was asked
# for; and what was used, if that is something else.
_HONEST: dict[str, tuple[Sequence[float], dict[str, float], dict[str, float]]] = {
    "0.40 nats": ([QUIET] * 3, {"temperature": 1}, {}),
    "0.97 nats": ([LOUD] * 3, {"temperature": 1}, {}),
    "Twice that": ([2 * LOUD] * 3, {"temperature": 1}, {}),
    "Twice that, in the provider alone": ([2 * LOUD, QUIET, QUIET], _WARM, {}),
    "Greedy": ([LOUD] * 3, {"temperature": 0}, {}),
    "Temperature 2": ([LOUD] * 3, {"temperature": 2}, {}),
    "Asked for 0.7, draws at 1.5": ([LOUD] * 3, _WARM, {"temperature": 1.5}),
    "Hidden `top_k` 5 and `top_p` 0.8": ([LOUD] * 3, _WARM, {"top_k": 5, "top_p": 0.8}),
    "Hidden presence penalty 1.5": ([LOUD] * 3, _WARM, {"presence_penalty": 1.5}),
    "Reference at 0.97, suspects at 0.40": ([LOUD, LOUD, QUIET], _WARM, {}),
    "Reference at 1.4, suspects at 0.40": ([LOUD, 1.4, QUIET], _WARM, {}),
    "Reference at 1.94, suspects at 0.40": ([LOUD, 2 * LOUD, QUIET], _WARM, {}),
}


class Bench:
    def __init__(self, folder: Path) -> None:
        self._texts, self._errors = partial(texts_of, folder), Errors(1)
        self._rng = np.random.default_rng(2)

    def _at(self, writer: str, nats: float) -> list[Text]:
        return [text for text in self._texts(writer) if text.nats == nats]

    def _judged(
        self, texts: Sequence[Text], evidence: str, **options: Any
    ) -> list[Answer]:
        scenes = (scene_of(text, self._errors, **options) for text in texts)
        return [Answer(len(scene.tokens), scene.judged(evidence)) for scene in scenes]

    def _median(self, texts: Sequence[Text], evidence: str, **options: Any) -> str:
        """No text comes twice in a run."""
        most, found = sum(len(text.ids) for text in texts), []
        for _ in range(_NOISES_A_TEXT):
            answers = self._judged(texts, evidence, **options)
            orders = (shuffled(answers, self._rng) for _ in range(_RUNS))
            found += [tokens_until_named(order, most) for order in orders]
        return _shown(found, most)

    def power(self) -> Iterator[Row]:
        yield ["Substitute", "Noise", "Tokens alone", "With the seed", "With logprobs"]
        for nats in LEVELS:
            int4 = self._at("int4", nats)
            yield ["int4", nats, *(self._median(int4, e) for e in EVIDENCE)]
            found = (self._median(int4, e, width=5) for e in EVIDENCE)
            yield ["int4, with lists of 5", nats, *found]
            for value in TEMPERATURES:
                own = [
                    t
                    for t in self._at("135M", nats)
                    if t.request["temperature"] == value
                ]
                found = (self._median(own, evidence) for evidence in EVIDENCE)
                yield [f"135M at temperature {value}", nats, *found]
            forged = self._median(int4, "logprobs", reports="real")
            yield ["int4, with forged logprobs", nats, "", "", forged]
            found = (self._one_in_five(nats, evidence) for evidence in EVIDENCE)
            yield ["int4 on one answer in five", nats, *found]
            found = (self._median(self._at("other int4", nats), e) for e in EVIDENCE)
            yield ["Another int4 than the suspect", nats, *found]

    def _one_in_five(self, nats: float, evidence: str) -> str:
        cheats, honest = (
            self._judged(self._at(writer, nats) * 2, evidence)
            for writer in ("int4", "real")
        )
        found = []
        for _ in range(_RUNS):
            own = shuffled(cheats, self._rng), shuffled(honest, self._rng)
            mixed = (next(own[self._rng.random() > 0.2]) for _ in range(_TOKENS))
            found.append(tokens_until_named(mixed, 2 * _TOKENS))
        return _shown(found, 2 * _TOKENS)

    def honest(self) -> Iterator[Row]:
        yield ["Provider", "Runs", "Named", "With no guard", "Control of int4"]
        texts = self._texts("real")
        for name, ((own, reference, suspects), asked, used) in _HONEST.items():
            servers = {"reference_nats": reference, "suspect_nats": suspects}
            drawn = [
                redrawn(text, self._errors, own, asked, asked | used)
                for text in texts * _DRAWS_A_TEXT
            ]
            answers = self._judged(drawn, "logprobs", **servers)
            hot = {"temperature": 1}
            written = [
                redrawn(shortened(text, 64), self._errors, reference, hot, hot)
                for text in texts
            ]
            trials = self._judged(written, "logprobs", **servers)
            named, unguarded, grades = 0, 0, Counter[str]()
            for _ in range(_RUNS):
                controls = self._controls(trials)
                grades[controls["int4"]] += 1
                order = [
                    answers[index] for index in self._rng.permutation(len(answers))
                ]
                named += tokens_until_named(order, _TOKENS, controls) < math.inf
                unguarded += tokens_until_named(order, _TOKENS) < math.inf
            shown = ", ".join(
                f"{count} {grade}" for grade, count in grades.most_common()
            )
            yield [name, _RUNS, named, unguarded, shown]
        yield [f"One prompt again and again, {_SHORT} tokens", *self._repeated(), ""]

    def _controls(self, trials: list[Answer]) -> dict[str, Control]:
        picked = [trials[i].result for i in self._rng.permutation(len(trials))[:6]]
        entries = [entry for result in picked for entry in result.lineup]
        return {
            name: control_of([e for e in entries if e.name == name]) or "none"
            for name in SUSPECTS
        }

    def _repeated(self) -> tuple[int, int, int]:
        """Every party has the same errors each time, and only the seed changes."""
        named = unguarded = 0
        for number, text in enumerate(texts := self._texts("real")):
            answers = []
            for seed in range(1, 21):
                self._errors.rng = np.random.default_rng(number)
                asked = _WARM | {"seed": seed}
                own = redrawn(shortened(text, _SHORT), self._errors, LOUD, asked, asked)
                answers += self._judged([own], "logprobs")
            run = partial(tokens_until_named, most=_TOKENS)
            named += run(cycle(answers), counts_repeats=False) < math.inf
            unguarded += run(cycle(answers)) < math.inf
        return len(texts), named, unguarded


def _shown(tokens: Sequence[float], most: int) -> str:
    median = np.quantile(tokens, 0.5, method="higher")
    return f"{median:,.0f}" if median < math.inf else f"over {most:,}"


def main() -> None:
    tables = "power", "honest"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=tables)
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    args = parser.parse_args()
    for name in args.table or tables:
        header, *rows = getattr(Bench(args.cache), name)()
        print_table(header, rows)


if __name__ == "__main__":
    main()
