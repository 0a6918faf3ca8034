# SPDX-License-Identifier: Apache-2.0
"""In the scheduler: takes each given answer through its grammar, ahead of the prefill.

Masks are made for one step's rows at a time, while the model runs that step.
"""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.deterministic.measuring.masks import AnswerMasks, GrammarOutputWithAnswers
from vllm.v1.deterministic.params import is_measured_in_prefill
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

GetBitmask = Callable[["Scheduler", SchedulerOutput], GrammarOutput | None]


class GrammarWalk:
    """Upstream's manager sees a stand-in request that decodes the answer, so reasoning
    parsers and every backend act as they did on the executor."""

    def __init__(self, request: Request, manager: StructuredOutputManager) -> None:
        params, grammar = request.sampling_params, request.structured_output_request
        assert params and params._given_tokens and grammar and request.prompt_token_ids
        # The one token that the real request samples is no part of the answer.
        request.structured_output_request = None
        self.request, self._manager, self._unused_state = request, manager, grammar
        self._tokens = params._given_tokens.tokens
        prompt_len = request.num_prompt_tokens - len(self._tokens) + 1
        self._prompt = request.prompt_token_ids[:prompt_len]
        self._start()

    def _start(self) -> None:
        real = self.request
        self._length = len(self._tokens)
        self._stand_in = Request(
            real.request_id, self._prompt, real.sampling_params, None
        )
        self._stand_in.structured_output_request = copy.copy(self._unused_state)

    def restart(self) -> None:
        grammar = self._unused_state.grammar
        assert isinstance(grammar, StructuredOutputGrammar)
        if grammar.is_terminated():
            grammar.rollback(1)  # The guidance backend's reset leaves it terminated.
        grammar.reset()
        self._start()

    def advance(self, num_computed_tokens: int) -> AnswerMasks:
        """The masks of the positions that the prefill has reached since last time."""
        request, manager = self._stand_in, self._manager
        requests, start = {request.request_id: request}, request.num_output_tokens
        end = min(num_computed_tokens - len(self._prompt) + 1, self._length)
        distinct: dict[bytes, int] = {}
        indices = []
        for token in self._tokens[start : max(end, 0)]:
            mask = manager.grammar_bitmask(requests, list(requests), {})
            assert mask is not None
            indices.append(distinct.setdefault(mask.tobytes(), len(distinct)))
            request.append_output_token_ids(token)
            if not manager.accept_tokens(request, [token]):
                self._length = request.num_output_tokens
                break
        rows = np.array([np.frombuffer(mask, np.uint8) for mask in distinct])
        return AnswerMasks(rows, np.array(indices), start, self._length)


class AnswerGrammars:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._walks: dict[str, GrammarWalk] = {}

    def masks(self, step: SchedulerOutput) -> dict[str, AnswerMasks]:
        scheduler = self._scheduler
        walks = self._walks = {
            req_id: walk
            for req_id, walk in self._walks.items()
            if not walk.request.is_finished()
        }
        for new in step.scheduled_new_reqs:
            if new.req_id in walks:  # It was preempted, and is measured anew.
                walks[new.req_id].restart()
            elif is_measured_in_prefill(new.sampling_params):
                request = scheduler.requests.get(new.req_id)
                if request is not None and request.use_structured_output:
                    manager = scheduler.structured_output_manager
                    walks[new.req_id] = GrammarWalk(request, manager)
        return {
            req_id: walk.advance(walk.request.num_computed_tokens)
            for req_id, walk in walks.items()
            if req_id in step.num_scheduled_tokens
        }


def with_answer_masks(get_grammar_bitmask: GetBitmask) -> GetBitmask:
    @functools.wraps(get_grammar_bitmask)
    def extended(scheduler: "Scheduler", step: SchedulerOutput) -> GrammarOutput | None:
        # Ours go first, because the manager fills one buffer for both.
        masks = scheduler.answer_grammars.masks(step)
        output = get_grammar_bitmask(scheduler, step)
        if not masks:
            return output
        output = output or GrammarOutput([], np.empty((0, 0), dtype=np.int32))
        return GrammarOutputWithAnswers(
            output.structured_output_request_ids, output.grammar_bitmask, masks
        )

    return extended
