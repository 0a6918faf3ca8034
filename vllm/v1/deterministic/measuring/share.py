# SPDX-License-Identifier: Apache-2.0
"""In the scheduler: keeps validation to a small share of each step, while others run.

A priority would do nothing under the default policy, would not shorten a step, and
could make a validation wait for ever. With a share, every step serves both.
"""

from typing import TYPE_CHECKING

from vllm.v1.deterministic.params import is_measured

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

# Of --max-num-batched-tokens. A GPU's usual 8,192 gives 512.
SHARE_OF_STEP = 1 / 16
MIN_TOKENS_A_STEP = 16


class ValidationShare:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._step = 0
        self._left = 0
        self._is_contended = False

    def must_wait(self, request: "Request") -> bool:
        """Whether to pass over a waiting request in this step."""
        return self._is_limited(request) and self._left <= 0

    def take(self, request: "Request", wanted: int) -> int:
        """How many of the tokens that it wants a request gets in this step."""
        if wanted <= 1 or not self._is_limited(request):
            return wanted
        if self._left <= 0:
            return 0
        # A prefill that cannot be cut runs whole, and later steps pay for it.
        config = self._scheduler.scheduler_config
        if config.enable_chunked_prefill and not request.has_encoder_inputs:
            wanted = min(wanted, self._left)
        self._left -= wanted
        return wanted

    def _is_limited(self, request: "Request") -> bool:
        if not is_measured(request.sampling_params):
            return False
        scheduler = self._scheduler
        if steps := scheduler.current_step - self._step:
            self._step, share = scheduler.current_step, self._tokens_a_step()
            self._left = min(self._left + steps * share, share)
            self._is_contended = not all(
                is_measured(other.sampling_params) or other.is_finished()
                for other in scheduler.requests.values()
            )
        return self._is_contended

    def _tokens_a_step(self) -> int:
        scheduler = self._scheduler
        # A hybrid model's prefill cannot advance by less than a block.
        by_blocks = scheduler.need_mamba_block_aligned_split
        least = scheduler.block_size if by_blocks else MIN_TOKENS_A_STEP
        # Nor by less than an aligned chunk, and a last token goes with its chunk.
        least = max(least, scheduler.prefill_chunk_alignment + 1)
        return max(int(scheduler.max_num_scheduled_tokens * SHARE_OF_STEP), least)
