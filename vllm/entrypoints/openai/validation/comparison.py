# SPDX-License-Identifier: Apache-2.0
"""Finds where the executor's header differs from the one that this server would write,
and says what each difference could have changed in this answer."""

from collections.abc import Iterator
from dataclasses import replace

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.exceptions import VLLMValidationError
from vllm.validation.differences import Difference, Effect
from vllm.validation.replay import Claim
from vllm.validation.rewrites import contradicted, declared_sampling, rewritten
from vllm.validation.verdicts import Finding, Reason
from vllm.validation.wire.commitment import committed
from vllm.validation.wire.request import SAMPLING_FIELDS

# A request's parts that reach the tokens only through the prompt or the grammar,
# which have hashes of their own. Any part that is not named here can change anything.
_DELIVERY_PARTS = {
    *("stop", "include_stop_str_in_output", "repetition_detection", "echo"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_reasoning"),
    *("response_format", "structured_outputs", "parallel_tool_calls"),
    *("documents", "truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
}
# These steer the parsers, which also say from where on a grammar holds.
_PARSER_PARTS = {
    *("tools", "tool_choice", "reasoning_effort", "chat_template"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
}
_STOP_ID_PARTS = {"stop_token_ids", "ignore_eos"}


class Comparison:
    def __init__(self, claim: Claim, rendered: Rendered) -> None:
        self._claim, self._rendered = claim, rendered
        self._header = rendered.header()
        self.setup: dict[str, str] = self._header["setup"]
        self._their_setup = claim.artifact.setup
        self._their_request = committed(self._their_setup)
        self._other_sampling = contradicted(_sampling_of(self._header), claim.artifact)

        params = rendered.resolved_params
        self._has_grammar = params.structured_outputs is not None
        self._has_budget = params.thinking_token_budget is not None
        # Stop ids are masked before `min_tokens`, and until a grammar is complete.
        self._masks_stop_ids = self._has_grammar or params.min_tokens > 0

    def differences(self) -> list[Difference]:
        """The gravest first. Under a pin, only what the pin cannot fix excuses."""
        found = list(self._claim.differences)
        found += [
            *self._sampling(),
            *self._prompt(),
            *self._request(),
            *self._settings(),
        ]
        if pinned := self._claim.request.profile:
            own = self._rendered.profile().sha256
            if own != pinned:
                detail = f"This server's profile is {own}, and not the pinned one."
                return [Difference(Reason.PROFILE_DIFFERS, detail, Effect.ANYTHING)]
            if self._other_sampling:
                raise Finding(
                    Reason.PARAMETER_MISMATCH,
                    f"The artifact's `{self._other_sampling[0]}` is not the pinned "
                    "profile's default.",
                )
            found = [replace(d, can_change=Effect.NOTHING) for d in found]
        unstable = list(self._unstable_prompt())
        return unstable + found if pinned else found + unstable

    async def as_executed(self) -> Rendered:
        """The request, with the sampling values that the executor says it used."""
        if not self._other_sampling:
            return self._rendered
        values = declared_sampling(self._claim.artifact)
        try:
            rendered = await self._rendered.with_sampling(
                values | {"top_k": int(min(values["top_k"], 2**62))}
            )
        except (ValueError, VLLMValidationError):
            rendered = self._rendered
        if rendered.params.temperature != values["temperature"] or (
            rendered is self._rendered
        ):
            raise Finding(
                Reason.MALFORMED_EVIDENCE, "No server takes the artifact's `sampling`."
            )
        return rendered

    def _sampling(self) -> Iterator[Difference]:
        """These excuse nothing, because the executor's values are the ones measured."""
        for name in self._other_sampling:
            if name in (self._their_request or ()):
                yield rewritten(name)
            else:
                yield Difference(
                    Reason.DEFAULTS_DIFFER,
                    f"The request leaves `{name}` to the server, and the executor's "
                    "default is not this server's.",
                )

    @property
    def _is_other_prompt(self) -> bool:
        return self._claim.artifact.prompt_sha256 != self._header["prompt_sha256"]

    def _prompt(self) -> Iterator[Difference]:
        if self._is_other_prompt:
            changed = [name for name in self._other_parts() if name in _PARSER_PARTS]
            if changed:
                yield replace(rewritten(changed[0]), can_change=Effect.ANYTHING)
            yield Difference(
                Reason.PROMPT_DIFFERS,
                "The executor's prompt tokens are not this server's: it answered "
                "another prompt, or has another tokenizer or chat template.",
                Effect.ANYTHING,
            )
        if self._their_setup.get("media") != self.setup.get("media"):
            yield Difference(
                Reason.PROMPT_DIFFERS,
                "The artifact does not commit to this request's media.",
                Effect.TOKENS,
                withholds_honest=self._their_request is not None,
            )

    def _unstable_prompt(self) -> Iterator[Difference]:
        if self._rendered.has_remote_media:
            yield Difference(
                Reason.PROMPT_UNSTABLE,
                "The request links to media, which may have changed since.",
                Effect.ANYTHING,
                withholds_honest=self._is_other_prompt,
            )
        is_pinned = self._claim.request.profile is not None
        if is_pinned and self._is_other_prompt and self._rendered.profile().reads_clock:
            yield Difference(
                Reason.PROMPT_UNSTABLE,
                "The prompts differ, and the chat template reads the clock.",
                Effect.ANYTHING,
            )

    def _other_parts(self) -> list[str]:
        theirs, ours = self._their_request, committed(self.setup)
        if theirs is None or ours is None:
            return []
        names = (theirs.keys() | ours.keys()) - {"seed", *SAMPLING_FIELDS}
        return sorted(name for name in names if theirs.get(name) != ours.get(name))

    def _request(self) -> Iterator[Difference]:
        for name in self._other_parts():
            # The name may be the executor's own text.
            shown = name if name.isidentifier() and len(name) < 40 else "another field"
            yield replace(
                rewritten(shown),
                can_change=self._effect_of_part(name),
                # A relay may join a stream, or make one.
                withholds_honest=name != "stream",
            )

    def _effect_of_part(self, name: str) -> Effect:
        if name == "max_tokens":
            return Effect.NOTHING  # The finish check allows for the executor's limit.
        if name == "stream":
            return Effect.DELIVERY if self._rendered.has_parser else Effect.NOTHING
        if name in _DELIVERY_PARTS:
            return Effect.DELIVERY
        if name in _PARSER_PARTS:
            return _delivery_and_tokens(self._has_grammar)
        if name in _STOP_ID_PARTS:
            return _delivery_and_tokens(self._masks_stop_ids)
        return Effect.DELIVERY | Effect.TOKENS

    def _settings(self) -> Iterator[Difference]:
        if not self._their_setup:
            return
        for name, effect in self._effects_of_settings().items():
            if self._their_setup.get(name) != self.setup.get(name):
                detail = f"But the two servers differ in `{name}`."
                yield Difference(Reason.SETUP_DIFFERS, detail, effect, False)

        if self._their_setup.get("grammar_source") == self.setup.get("grammar_source"):
            return
        effect = Effect.TOKENS | Effect.ENDING
        if self._their_request is None:
            if self._has_ordered_grammar():
                detail = "But the artifact does not say which grammar was compiled."
                yield Difference(Reason.REQUEST_DIFFERS, detail, effect, False)
        elif any(
            self._their_setup.get(name) != self.setup.get(name)
            for name in (
                "tool_parser",
                "tool_strict_level",
                "reasoning_parser",
                "grammar",
            )
        ):
            detail = "But the two servers compiled different grammars."
            yield Difference(Reason.SETUP_DIFFERS, detail, effect, False)
        else:
            yield Difference(
                Reason.REQUEST_DIFFERS,
                "The executor compiled another `grammar`. A schema's keys may have "
                "been reordered on the way, or in a store.",
                effect,
            )

    def _effects_of_settings(self) -> dict[str, Effect]:
        # Even with no tools, some tool parsers drop their own markup.
        tools = Effect.OMISSION
        if self._rendered.uses_tools:
            tools = _delivery_and_tokens(self._has_grammar or not self._their_request)
        return {
            "grammar": Effect.TOKENS | Effect.ENDING,
            "long_rope": Effect.TOKENS,
            "masked_token_ids_sha256": Effect.TOKENS,
            "reasoning_end_token_ids": Effect.TOKENS
            if self._has_budget
            else Effect.NOTHING,
            "reasoning_parser": _delivery_and_tokens(
                self._has_grammar or self._has_budget
            ),
            "skip_special_tokens": Effect.DELIVERY,
            "stop_token_ids": _delivery_and_tokens(self._masks_stop_ids),
            "tool_parser": tools,
            "tool_strict_level": tools,
        }

    def _has_ordered_grammar(self) -> bool:
        grammar = self._rendered.params.structured_outputs
        return grammar is not None and bool(grammar.json or grammar.structural_tag)


def _delivery_and_tokens(reaches_tokens: bool) -> Effect:
    return Effect.DELIVERY | (Effect.TOKENS if reaches_tokens else Effect.NOTHING)


def _sampling_of(header: dict) -> dict[str, float]:
    return {
        name: float(header["sampling"].get(name) or off)
        for name, (off, _, _) in SAMPLING_FIELDS.items()
    }
