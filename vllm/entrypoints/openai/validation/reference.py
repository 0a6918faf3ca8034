# SPDX-License-Identifier: Apache-2.0
"""This server's engine, as a reference for the judge."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import msgspec
import numpy as np

from vllm.entrypoints.openai.validation.delivery import check_delivery
from vllm.entrypoints.openai.validation.measuring import measure_lists
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.validation.usage import as_proof, prompt_miscounts
from vllm_verify.choices import OffLoop
from vllm_verify.judging.constraints import Constraints
from vllm_verify.references import BROKEN, Rendering, Vocabulary
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.choices import Answer
from vllm_verify.wire.request import SAMPLING_FIELDS

_GRAMMARS = "json", "regex", "choice", "grammar", "json_object", "structural_tag"


@dataclass
class EngineVocabulary(Vocabulary):
    tokenizer: Any
    off_loop: OffLoop

    async def encode(self, text: str) -> list[int]:
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        return await self.off_loop(encode, text)

    async def decode(self, tokens: Sequence[int]) -> str:
        return await self.off_loop(self._decode, tokens)

    async def texts(self, tokens: Sequence[int]) -> list[str]:
        pieces = await self.off_loop(_pieces, self.tokenizer)
        if not pieces:
            return await self.off_loop(lambda: [self._decode([t]) for t in tokens])
        known = (pieces[token] if token < len(pieces) else b"" for token in tokens)
        return [piece.decode(errors="replace") for piece in known]

    async def ids_of(self, pieces: Sequence[bytes]) -> list[int]:
        ids = await self.off_loop(_ids_by_bytes, self.tokenizer)
        return [ids.get(piece, -1) for piece in pieces]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)


@dataclass(kw_only=True)
class EngineRendering(Rendering):
    rendered: Rendered
    is_pinned: bool
    off_loop: OffLoop
    must_decode: Callable[[], Awaitable[bool]]

    @classmethod
    async def of(cls, rendered: Rendered, off_loop: OffLoop, **fields: Any) -> Self:
        own, model = await rendered.profile(), rendered.engine.model_config
        params = rendered.resolved_params
        vocabulary = EngineVocabulary(
            rendered.engine.renderer.get_tokenizer(), off_loop
        )
        markers, reasoning = None, rendered.engine.vllm_config.reasoning_config
        if reasoning and (end := reasoning.natural_reasoning_end_token_ids):
            start = reasoning.reasoning_start_token_ids or []
            markers = await vocabulary.decode(start), await vocabulary.decode(end)
        return cls(
            prompt=rendered.prompt_token_ids,
            prompt_length=len(rendered.prompt_token_ids),
            vocabulary=vocabulary,
            vocab_size=model.get_vocab_size(),
            context=model.max_model_len,
            defaults={name: getattr(rendered.params, name) for name in SAMPLING_FIELDS},
            end_ids=frozenset(params.all_stop_token_ids),
            model_names=rendered.model_names,
            reads_clock=own.reads_clock,
            profile=own.sha256,
            # A profile does not say which of stock vLLM's two noises its servers have.
            keeps_pins=not model.use_fp64_gumbel,
            has_remote_media=rendered.has_remote_media,
            cuts_special_tokens=rendered.cuts_special_tokens,
            echo=rendered.echo,
            prompt_end=await vocabulary.decode(rendered.prompt_token_ids[-2:]),
            reasoning_markers=markers,
            scores_other_prompts=rendered.engine_input["type"] == "token",
            rendered=rendered,
            off_loop=off_loop,
            **fields,
        )

    def constraints(self) -> Constraints:
        rendered, params = self.rendered, self.rendered.params
        fields = {
            name: getattr(params, name, None) for name in Constraints.model_fields
        }
        grammar = rendered.resolved_params.structured_outputs
        fields["structured_outputs"] = grammar and {
            n: getattr(grammar, n) for n in _GRAMMARS
        }
        fields["include_reasoning"] = not rendered.hides_reasoning
        constraints = Constraints.of(fields | rendered.tool_fields())
        return constraints.model_copy(update={"uses_tools": rendered.uses_tools})

    def with_prompt(self, prompt: list[int]) -> Self:
        own = self.rendered
        engine_input: Any = {**own.engine_input, "prompt_token_ids": prompt}
        other = replace(
            own,
            engine_input=engine_input,
            resolved=msgspec.structs.replace(own.resolved, prompt_token_ids=prompt),
        )
        return replace(super().with_prompt(prompt), rendered=other)

    async def templated(self, chat: dict[str, Any]) -> list[int] | None:
        return await self.rendered.templated(chat)

    async def check_delivery(
        self, answer: Answer, tokens: list[int]
    ) -> list[CheckFailed]:
        bill = prompt_miscounts(answer.usage, len(self.rendered.prompt_token_ids))
        failures = check_delivery(self.rendered, answer, tokens, not self.is_pinned)
        with validation_metrics().stage_seconds.labels("binding").time():
            return [*map(as_proof, bill), *await self.off_loop(list, failures)]

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        rendered, decode = self.rendered, await self.must_decode()
        validation_metrics().positions.inc(len(tokens))
        with validation_metrics().stage_seconds.labels("distance").time():
            try:
                return await measure_lists(rendered, tokens, listed, decode)
            except CheckFailed as failure:
                if failure.reason is not Reason.TOKEN_NOT_ALLOWED or self.is_pinned:
                    raise
                # The executor may have had another grammar, or none.
                free = await rendered.with_sampling({"structured_outputs": None})
                return await measure_lists(free, tokens, listed, decode)


@lru_cache(maxsize=1)
def _pieces(tokenizer: Any) -> list[bytes]:
    from xgrammar import TokenizerInfo

    try:
        return TokenizerInfo.from_huggingface(tokenizer).decoded_vocab
    except ValueError:  # Not a tokenizer that it knows. The text will serve.
        return []


@lru_cache(maxsize=1)
def _ids_by_bytes(tokenizer: Any) -> dict[bytes, int]:
    # vLLM reports a part of a character as nothing, or as a broken one.
    pieces = enumerate(_pieces(tokenizer))
    return {
        piece: token
        for token, piece in pieces
        if piece and BROKEN.encode() not in piece
    }
