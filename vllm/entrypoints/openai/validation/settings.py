# SPDX-License-Identifier: Apache-2.0
"""Compares the two servers' settings, as an artifact's `setup` states them."""

from collections.abc import Iterator, Mapping

from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.validation.wire.commitment import committed
from vllm_verify.differences import Difference
from vllm_verify.verdicts import Effect, Reason

_PARSERS = ("tool_parser", "reasoning_parser")
_GRAMMAR_SETTINGS = (*_PARSERS, "tool_strict_level", "grammar")
_GRAMMAR_PARTS = ("response_format", "structured_outputs", "tools", "tool_choice")
_OF_A_GRAMMAR = Effect.TOKENS | Effect.ENDING


class Settings:
    def __init__(
        self, theirs: Mapping[str, str], ours: Mapping[str, str], rendered: Rendered
    ) -> None:
        self._theirs, self._ours, self._rendered = theirs, ours, rendered
        self._their_request = committed(theirs)

        params = rendered.resolved_params
        self._has_grammar = params.structured_outputs is not None
        self._has_budget = params.thinking_token_budget is not None
        # Parsers also say from where on a grammar holds.
        self.effect_of_parsers = _delivery(and_tokens=self._has_grammar)
        # Stop ids are masked before `min_tokens`, and until a grammar is complete.
        self.effect_of_stop_ids = _delivery(self._has_grammar or params.min_tokens > 0)

    def differences(self) -> Iterator[Difference]:
        if not self._theirs:
            return
        for name, effect in self._effects().items():
            if self._differ_in(name):
                detail = f"But the two servers differ in `{name}`."
                yield Difference(Reason.SETUP_DIFFERS, detail, effect, False)
        if self._differ_in("grammar_source") and self._may_have_grammar():
            yield from self._other_grammar()

    def _effects(self) -> dict[str, Effect]:
        # Even with no tools, some tool parsers drop their own markup.
        tools = Effect.OMISSION
        if self._rendered.uses_tools:
            tools = _delivery(self._has_grammar or not self._their_request)
        return {
            "grammar": _only_if(self._may_have_grammar(), _OF_A_GRAMMAR),
            "long_rope": _only_if("long_rope" in self._ours, Effect.TOKENS),
            "masked_token_ids_sha256": Effect.TOKENS,
            "reasoning_end_token_ids": _only_if(self._has_budget, Effect.TOKENS),
            "reasoning_parser": _delivery(self._has_grammar or self._has_budget),
            "skip_special_tokens": Effect.DELIVERY,
            "stop_token_ids": self.effect_of_stop_ids,
            "tool_parser": tools,
            "tool_strict_level": tools,
        }

    def _may_have_grammar(self) -> bool:
        """A request asks for one, or a parser adds its own, as Mistral's does."""
        return (
            self._has_grammar
            or self._their_request is None
            or any(name in self._their_request for name in _GRAMMAR_PARTS)
            or any(name in self._theirs for name in _PARSERS)
        )

    def _other_grammar(self) -> Iterator[Difference]:
        if self._their_request is None:
            grammar = self._rendered.params.structured_outputs
            if grammar is not None and (grammar.json or grammar.structural_tag):
                detail = "But the artifact does not say which grammar was compiled."
                yield Difference(Reason.REQUEST_DIFFERS, detail, _OF_A_GRAMMAR, False)
        elif any(map(self._differ_in, _GRAMMAR_SETTINGS)):
            detail = "But the two servers compiled different grammars."
            yield Difference(Reason.SETUP_DIFFERS, detail, _OF_A_GRAMMAR, False)
        else:
            yield Difference(
                Reason.REQUEST_DIFFERS,
                "The executor compiled another `grammar`. A schema's keys may have "
                "been reordered on the way, or in a store.",
                _OF_A_GRAMMAR,
            )

    def _differ_in(self, name: str) -> bool:
        return self._theirs.get(name) != self._ours.get(name)


def _delivery(and_tokens: bool) -> Effect:
    return Effect.DELIVERY | _only_if(and_tokens, Effect.TOKENS)


def _only_if(is_in_play: bool, effect: Effect) -> Effect:
    return effect if is_in_play else Effect.NOTHING
