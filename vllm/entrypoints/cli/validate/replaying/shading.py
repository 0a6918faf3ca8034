# SPDX-License-Identifier: Apache-2.0
"""Shades the tokens of an answer that has only been through Stage 1."""

import bisect
import math
from collections.abc import Iterator

from vllm.entrypoints.cli.validate.replaying.draws import Replayer
from vllm.entrypoints.cli.validate.replaying.vocabulary import TokenTexts
from vllm.v1.sample.deterministic_utils import TAIL, is_decimal
from vllm.validation.wire.answer import read_answer
from vllm_verify.display.shading import RARITY_STEPS, Shown, Token
from vllm_verify.result import ReplayReport, ValidationResponse
from vllm_verify.wire.request import Job


def show_replay(
    vocabulary: TokenTexts | None, job: Job, result: ValidationResponse
) -> Shown:
    answer = read_answer(job.response)
    draws = Replayer(job.request, answer.artifact)
    tokens = by_replay(draws, result.replay, vocabulary)
    length = len(answer.artifact.positions)
    return Shown(answer.message, length, tokens, "replay", vocabulary is None)


def by_replay(
    draws: Replayer, replay: ReplayReport | None, vocabulary: TokenTexts | None
) -> Iterator[Token]:
    # Replay goes from the start, and stops at a mismatch.
    reached = replay.n_honest + replay.n_inconclusive if replay else 0
    for index, (token, logprobs) in enumerate(draws.artifact.positions):
        logprob = logprobs.get(token, logprobs.get(TAIL))
        if replay and index == replay.fraud_position:
            classes = "mismatch"
            note = f"the draw gives {draws.replay(index).expected_token}"
        elif not replay or index >= reached:
            classes, note = "unreplayed", "not replayed"
        elif replay.n_inconclusive and (reason := draws.replay(index).reason):
            classes, note = "unreplayed", reason
        else:
            surprise = -float(logprob) if logprob and is_decimal(logprob) else 0.0
            shade = bisect.bisect(RARITY_STEPS, surprise, key=math.log)
            classes = f"r{shade}" if shade else ""
            note = f"{'logprob' if token in logprobs else 'in the tail of'} {logprob}"
        text = vocabulary.text(token) if vocabulary else token
        yield Token(
            f"[{token}]" if text is None else text,
            classes,
            f"position {index}, token {token}\n{note}",
        )
