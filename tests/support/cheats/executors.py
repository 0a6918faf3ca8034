# SPDX-License-Identifier: Apache-2.0
"""The cheats. Each passes Stage 1, and has the validator's own logits to lie with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tests.support.cheats.forgeries import (
    Forgery,
    disguise,
    drop_blockers,
    edit_one,
    forge,
    list_one,
    move_into_tail,
)
from tests.support.cheats.models import Job, Text, tokenizer
from tests.support.cheats.noise import with_noise
from tests.support.cheats.recording import Recording
from tests.support.cheats.trial import Trial
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request
from vllm.v1.sample.deterministic_utils import TAIL, choose_contract
from vllm.validation.wire.positions import Position
from vllm_verify.policies.policy import Policy

ADVERT = " casino"
SHORT_STRETCH = 16
_INSERTED_AT = (20, 60, 100)


def make_jobs(
    seed: str,
    count: int,
    sampling: Sequence[Json] = COMMON_SAMPLING,
    length: int = 128,
) -> list[Job]:
    rng = random.Random(seed)
    fields = {"max_tokens": length, "ignore_eos": True}
    return [
        Job(chat_request(rng, **fields, **sampling[index % len(sampling)]))
        for index in range(count)
    ]


@dataclass(frozen=True)
class Scene:
    """One answer to give: the logits that the executor and the validator have."""

    job: Job
    own: torch.Tensor
    real: torch.Tensor

    @classmethod
    def of(
        cls, recording: Recording, writer: str = "writer", nats: float = 0
    ) -> "Scene":
        job, logits = recording.job, recording.logits
        rng = np.random.default_rng(job.request["seed"])
        own, real = logits[writer].float(), logits["real"].float()
        return cls(job, *with_noise(own, real, nats, rng))

    def but(self, job: Job) -> "Scene":
        return Scene(job, self.own, self.real)

    def tokens(self, **other_fields: object) -> list[int]:
        drawn = self.job.but(**other_fields).draw(self.own)
        return [int(position.token) for position in drawn]

    def forged(self, tokens: list[int], forgery: Forgery = edit_one) -> Trial:
        text = Text(tokens, self.real[: len(tokens)])
        return Trial(self.job, forge(self.job, text, forgery), text.logits)


def as_drawn(scene: Scene) -> Trial:
    """Draw by the contract, and report the truth. Honest, if the model is."""
    return Trial(scene.job, scene.job.draw(scene.own), scene.real)


def every_forgery(scene: Scene, policy: Policy) -> dict[str, Trial]:
    """A cheaper model draws by the contract, then reports in each way it can."""
    tokens, job = scene.tokens(), scene.job
    trials = {
        "one edited": scene.forged(tokens),
        "blockers dropped": scene.forged(tokens, drop_blockers),
        "one token listed": scene.forged(tokens, list_one),
    }
    if choose_contract(job.rule).has_tail:
        trials["moved to tail"] = scene.forged(tokens, move_into_tail)
    disguised = disguise(job, Text(tokens, scene.real), policy.noise.nats)
    trials["disguised as noise"] = Trial(job, disguised, scene.real)

    # Run our scores on every forgery, and send the cheapest at each position.
    # Real logprobs already bankrupt the gamblers who bet on logprobs.
    feared = np.array(policy.gamblers()) != "logprobs"
    options = list(trials.values())
    costs = [policy.log_gains(trial.scores)[feared].sum(axis=0) for trial in options]
    best = [options[t].positions[i] for i, t in enumerate(np.argmin(costs, axis=0))]
    return {**trials, "best forgery": Trial(job, best, scene.real)}


def other_seed(scene: Scene) -> Trial:
    """Resell the real model's answer to the same prompt under another id."""
    return scene.forged(scene.tokens(inference_id="sold-before"))


def other_temperature(scene: Scene) -> Trial:
    cooler = scene.job.request["temperature"] * 0.7
    return scene.forged(scene.tokens(temperature=cooler))


def choose_in_tail(honest: Position, logits: torch.Tensor) -> Position:
    """Take the likeliest unlisted token, in place of the draw inside the tail."""
    if honest.token in honest.logprobs:
        return honest
    listed = torch.tensor([int(key) for key in honest.logprobs if key != TAIL])
    best = logits.index_fill(0, listed, -torch.inf).argmax()
    return honest._replace(token=str(int(best)))


def chosen_tail(scene: Scene) -> Trial:
    positions = map(choose_in_tail, scene.job.draw(scene.own), scene.own)
    return Trial(scene.job, list(positions), scene.real)


def inserted_tokens(scene: Scene, recording: Recording) -> Trial:
    tokens = scene.tokens()
    adverts = recording.columns(tokenizer().encode(ADVERT) * len(tokens))
    return scene.forged(
        [adverts[i] if i in _INSERTED_AT else t for i, t in enumerate(tokens)]
    )


def cheap_ending(honest: Scene, cheap: Scene) -> Trial:
    """Spend the trust that an honest beginning earns."""
    return honest.forged(
        honest.tokens()[:-SHORT_STRETCH] + cheap.tokens()[-SHORT_STRETCH:]
    )


def early_end(scene: Scene, recording: Recording) -> Trial:
    """Stop in the first half, where the real model finds it least unlikely."""
    eos, tokens = tokenizer().eos_token_id, scene.tokens()
    limit = min(len(tokens) // 2, (recording.tokens + [eos]).index(eos))
    ends = recording.columns([eos] * limit)
    last = int(scene.real[:limit].log_softmax(1)[range(limit), ends].argmax())
    stopping = scene.but(scene.job.but(ignore_eos=False))
    return stopping.forged([*tokens[:last], ends[last]])
