# SPDX-License-Identifier: Apache-2.0
"""Models under an executor's full control, run by Transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
)
from transformers.masking_utils import sdpa_mask

from tests.support.servers import SMALL_MODEL
from tests.support.traffic import Json
from vllm.v1.deterministic.transport.collector import format_position
from vllm.v1.sample.deterministic_utils import DrawRule, derive_chain_bound_seed
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import UNUSED_ID, pack_draw_params
from vllm.validation.wire.positions import Position

_FP8_INPUTS = ("q_proj", "k_proj", "v_proj", "o_proj", "block_sparse_moe")
_FP8_OUTPUTS = ("k_proj", "v_proj")


@cache
def tokenizer(model: str = SMALL_MODEL) -> Any:
    """Every SmolLM2 has the same one."""
    return AutoTokenizer.from_pretrained(model)


@dataclass(frozen=True)
class Job:
    request: Json
    model: str = SMALL_MODEL

    @cached_property
    def rule(self) -> DrawRule:
        names = ("temperature", "top_p", "top_k", "min_p")
        return DrawRule.from_floats(
            **{name: self.request[name] for name in names if name in self.request}
        )

    @cached_property
    def base_seed(self) -> str:
        return derive_chain_bound_seed(
            self.request["seed"], self.request["inference_id"]
        )

    @cached_property
    def prompt(self) -> list[int]:
        return tokenizer(self.model).apply_chat_template(
            self.request["messages"], add_generation_prompt=True, return_dict=False
        )

    def but(self, **fields: Any) -> "Job":
        return Job({**self.request, **fields}, self.model)

    def draw(
        self, logits: torch.Tensor, indexes: Sequence[int] | None = None
    ) -> list[Position]:
        """What an honest executor reports for these rows of logits."""
        rows = torch.arange(len(logits))
        params = np.tile(pack_draw_params(self.rule, self.base_seed), (len(rows), 1))
        tokens, listing = deterministic_sample(
            logits,
            rows,
            torch.from_numpy(params),
            rows if indexes is None else torch.tensor(indexes),
        )
        return [
            Position(**format_position(token, entries[entries[:, 0] != UNUSED_ID]))
            for token, entries in zip(tokens.tolist(), listing.numpy(), strict=True)
        ]


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    logits: torch.Tensor
    """[len(tokens), vocab] What predicted each token."""


class Model:
    def __init__(
        self,
        name: str,
        bits: int | None = None,
        dtype: torch.dtype = torch.float32,
        fp8: bool = False,
        group: int = 32,
    ) -> None:
        """`bits` rounds the weights, and `fp8` the activations and the KV cache."""
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="grouped",
            # The default copies an expert's weights for each token: many gigabytes.
            experts_implementation="eager",
        ).requires_grad_(False)
        for module in self._model.model.modules() if bits else ():
            if isinstance(module, torch.nn.Linear):
                module.weight.copy_(_quantised(module.weight.float(), bits or 0, group))
        for module in self._model.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = partial(_summed_in_float32, module)
        for path, module in self._model.named_modules() if fp8 else ():
            if path.endswith(_FP8_INPUTS):
                module.register_forward_pre_hook(lambda _, x: (_as_fp8(x[0]), *x[1:]))
            if path.endswith(_FP8_OUTPUTS):
                module.register_forward_hook(lambda _, __, output: _as_fp8(output))

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)

    def score(self, job: Job, tokens: list[int]) -> Text:
        """One prefill."""
        ids = torch.tensor([job.prompt + tokens[:-1]])
        output = self._model(ids, use_cache=False, logits_to_keep=len(tokens))
        return Text(tokens, output.logits[0].float())

    def score_all(self, jobs: Sequence[Job], texts: list[list[int]]) -> list[Text]:
        """In one batch, which reads the weights once."""
        pairs = list(zip(jobs, texts, strict=True))
        rows = [torch.tensor(job.prompt + tokens[:-1]) for job, tokens in pairs]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        batch = self._model(ids, use_cache=False).logits
        return [
            Text(tokens, logits[len(job.prompt) - 1 :][: len(tokens)].float())
            for (job, tokens), logits in zip(pairs, batch, strict=True)
        ]

    def generate(
        self,
        jobs: Sequence[Job],
        length: int,
        steer: Callable[[Position, torch.Tensor], Position] = lambda honest, _: honest,
    ) -> list[Text]:
        """Draw `length` tokens by the contract. `steer` may change each one."""

        def choose(job: Job, index: int, logits: torch.Tensor) -> int:
            (honest,) = job.draw(logits[None], [index])
            return int(steer(honest, logits).token)

        return self.write(jobs, length, choose)

    def write(
        self,
        jobs: Sequence[Job],
        length: int,
        choose: Callable[[Job, int, torch.Tensor], int],
    ) -> list[Text]:
        contexts = [job.prompt for job in jobs]
        padded = tokenizer(jobs[0].model).pad(
            {"input_ids": contexts}, padding_side="left", return_tensors="pt"
        )
        ids, mask, past = padded["input_ids"], padded["attention_mask"], None
        steps, tokens = (
            torch.empty(len(jobs), length, self._model.config.vocab_size),
            [],
        )
        for index in range(length):
            output = self._model(
                ids,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
                cache=past,
                logits_to_keep=1,
            )
            logits = output.logits[:, 0].float()
            rows = zip(jobs, logits, strict=True)
            chosen = [choose(job, index, row) for job, row in rows]
            steps[:, index] = logits
            tokens.append(chosen)
            ids, past = torch.tensor(chosen)[:, None], output.cache
            mask = F.pad(mask, (0, 1), value=1)
        return [Text([s[row] for s in tokens], own) for row, own in enumerate(steps)]


def _summed_in_float32(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """As torch does, but quick also on a CPU with no bfloat16 instructions."""
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(inputs.float(), layer.weight.float(), bias).to(inputs.dtype)


def _quantised(weight: torch.Tensor, bits: int, group: int) -> torch.Tensor:
    """Round to nearest: int8 per row, int4 in groups with a zero point."""
    if bits == 8:
        step = weight.abs().amax(1, keepdim=True) / 127
        return (weight / step).round() * step
    groups = weight.view(-1, group)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low).clamp(min=1e-9) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).view_as(weight)


def _as_fp8(values: torch.Tensor) -> torch.Tensor:
    """Round to e4m3, scaled for each token."""
    largest = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-9)
    scale = largest / torch.finfo(torch.float8_e4m3fn).max
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


def _grouped_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    # With a padding mask, the stock function copies the cache once per query head.
    causal = attention_mask is None and query.shape[2] > 1
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attention_mask,
        is_causal=causal,
        scale=kwargs["scaling"],
        enable_gqa=True,
    )
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register("grouped", _grouped_attention)
AttentionMaskInterface.register("grouped", sdpa_mask)
