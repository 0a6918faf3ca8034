# SPDX-License-Identifier: Apache-2.0
"""Has each executor answer along the recordings, and keeps the scores."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.cheats.honest import honest_scenes
from benchmarks.cheats.recordings import Recordings
from tests.support.cheats import executors
from tests.support.cheats.executors import Scene, as_drawn
from tests.support.cheats.recording import Recording
from tests.support.cheats.trial import Trial
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import ScoreArrays

Groups = dict[str, list[ScoreArrays]]
Named = Iterable[tuple[str, Trial]]


@dataclass(frozen=True)
class Fleet:
    """Executors and a validator that have `nats` of simulated noise between them, on
    top of the real noise of the recordings."""

    recordings: Recordings
    policy: Policy
    nats: float

    def honest(self, count: int, factor: float = 1) -> list[ScoreArrays]:
        name = f"{count} honest answers at {self.nats * factor:.2f}"

        def answer() -> Iterator[ScoreArrays]:
            texts = self.recordings.get("honest")
            scenes = honest_scenes(texts, name, count, self.nats * factor)
            return (as_drawn(scene).scores for scene in scenes)

        return self.recordings.derived(name, answer)

    def forgers(self, kind: str) -> Groups:
        """A cheaper model, with its own logprobs and with every forgery."""

        def answer(recording: Recording) -> Named:
            scene = Scene.of(recording, nats=self.nats)
            yield kind, as_drawn(scene)
            for name, trial in executors.every_forgery(scene, self.policy).items():
                yield f"{kind}, {name}", trial

        return self._each(kind, answer)

    def steerers(self) -> Groups:
        """Executors that run the real model, and do not draw as they were asked to."""

        def answer(recording: Recording) -> Named:
            scene, rule = Scene.of(recording, nats=self.nats), recording.job.rule
            if not rule.greedy:
                yield "another seed", executors.other_seed(scene)
                yield "0.7 of the temperature", executors.other_temperature(scene)
            unfiltered = scene.job.but(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
            yield "chosen tail token", executors.chosen_tail(scene.but(unfiltered))
            yield "three inserted tokens", executors.inserted_tokens(scene, recording)
            yield "early end", executors.early_end(scene, recording)

        return self._each("honest", answer)

    def other_texts(self) -> Groups:
        def other_prompt(recording: Recording) -> Named:
            scene = Scene.of(recording, nats=self.nats)
            yield "another prompt", scene.forged(scene.tokens())

        def loop(recording: Recording) -> Named:
            scene = Scene.of(recording, "real", self.nats)
            tokens = recording.columns(recording.tokens)
            yield "one sentence in a loop", scene.forged(tokens)

        return self._each("another prompt", other_prompt) | self._each("loop", loop)

    def close_copies(self) -> Groups:
        def answer(recording: Recording) -> Named:
            scene = partial(Scene.of, recording, nats=self.nats)
            yield "int8", as_drawn(scene("int8"))
            ending = executors.cheap_ending(scene(), scene("smaller model"))
            yield f"smaller model for the last {executors.SHORT_STRETCH}", ending

        return self._each("close copies", answer)

    def _each(self, kind: str, answer: Callable[[Recording], Named]) -> Groups:
        def scored() -> Iterator[tuple[str, ScoreArrays]]:
            for recording in self.recordings.get(kind):
                yield from ((name, trial.scores) for name, trial in answer(recording))

        groups = defaultdict(list)
        name = f"cheats along {kind} under {self.policy.name}"
        for executor, scores in self.recordings.derived(name, scored):
            groups[executor].append(scores)
        return dict(groups)
