# SPDX-License-Identifier: Apache-2.0
"""A setting excuses only the tokens whose logits it could have changed."""

import asyncio
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.grammars import before_markup, surely_allowed
from vllm_verify.judging.layout import Layout
from vllm_verify.judging.tool_calls import allowed_in_calls
from vllm_verify.references import Rendering

# How long the words that close a thought may be, and how early they may come.
_AROUND_A_BUDGET = -8, 64


class ExemptTokens(NamedTuple):
    is_exempt: np.ndarray
    """[n, 1 + width] The token, then the list's entries. A free entry is no rival, and
    nobody bets on a free token."""
    causes: tuple[str, ...]
    """The request's fields that free something."""
    is_markup: np.ndarray | bool = False
    """[n] Tokens that the template has written. They are free with any reference."""
    is_doubtful: np.ndarray | bool = False
    """[n] Tokens that are free only because the model may have had another context.
    They still have to fit for the answer to be honest."""

    @classmethod
    async def of(
        cls,
        constraints: Constraints,
        rendering: Rendering,
        ids: np.ndarray,
        layout: Layout | None = None,
    ) -> Self:
        """Engines differ in these settings, and a list cannot follow them."""
        rows, vocabulary = np.arange(len(ids))[:, None], rendering.vocabulary
        everything = np.ones(ids.shape, dtype=bool)
        is_end = everything
        if rendering.end_ids:
            is_end = np.isin(ids, [*rendering.end_ids, *constraints.stop_token_ids])
        exempted = {}
        if constraints.ignore_eos:  # llama.cpp forbids the end token.
            exempted["ignore_eos"] = is_end
        if constraints.min_tokens:
            is_early = rows < min(constraints.min_tokens, len(ids))
            exempted["min_tokens"] = is_end & is_early
        if constraints.logit_bias:
            exempted["logit_bias"] = np.isin(ids, list(constraints.logit_bias))
        if constraints.allowed_token_ids:
            exempted["allowed_token_ids"] = ~np.isin(ids, constraints.allowed_token_ids)
        if (budget := constraints.thinking_token_budget) is not None:
            first, last = (min(budget, 2**31) + n for n in _AROUND_A_BUDGET)
            is_near = (rows >= first) & (rows <= last)
            exempted["thinking_token_budget"] = everything & is_near
        needs_text = {
            "bad_words": constraints.bad_words,
            "structured_outputs": constraints.structured_outputs,
            "tools": constraints.uses_tools,
        }
        exempted |= {name: everything for name, value in needs_text.items() if value}
        if vocabulary and constraints.bad_words:
            banned = []
            for word, start in product(constraints.bad_words, ("", " ")):
                banned += (await vocabulary.encode(start + word.lstrip()))[-1:]
            exempted["bad_words"] = np.isin(ids, banned)
        if vocabulary and constraints.uses_tools:
            texts = await vocabulary.texts(ids[:, 0].tolist())
            is_open = before_markup(texts)
            if layout and layout.has_calls:  # To open a call is the model's own choice.
                is_open = np.r_[True, is_open[:-1]]
            exempted["tools"] = everything & ~is_open[:, None]
        if vocabulary and constraints.structured_outputs:
            known, places = np.unique(ids.clip(min=0), return_inverse=True)
            texts = await vocabulary.texts(known.tolist())
            table = np.array(texts, dtype=object)[places.reshape(ids.shape)]
            allowed = await asyncio.to_thread(
                surely_allowed,
                constraints.structured_outputs,
                table[:, 0].tolist(),
                table[:, 1:].tolist(),
            )
            ends = np.isin(ids, list(rendering.end_ids))
            exempted["structured_outputs"] = ~allowed | ends
        if vocabulary and layout and constraints.uses_tools:
            in_calls = await allowed_in_calls(layout, constraints, ids, vocabulary)
            exempted["tools"] &= ~(in_calls | layout.is_in("prose")[: len(ids), None])
            if "tool_choice" in constraints.structured_outputs:
                exempted["structured_outputs"] = ~in_calls
        return cls(np.any([~everything, *exempted.values()], axis=0), tuple(exempted))

    def of_rebuilt(self, layout: Layout, first_doubtful: int) -> Self:
        is_exempt = self.is_exempt.copy()
        is_markup = layout.owners[: len(is_exempt)] < 0
        is_exempt[:, 0] |= is_markup
        is_doubtful = ~is_exempt[:, 0] & (np.arange(len(is_exempt)) >= first_doubtful)
        is_exempt[:, 0] |= is_doubtful
        return type(self)(is_exempt, self.causes, is_markup, is_doubtful)
