# SPDX-License-Identifier: Apache-2.0
"""Finds where the executor's header differs from the one that this server would write,
and says what each difference could have changed in this answer."""

from collections.abc import Iterator
from dataclasses import replace

from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.entrypoints.openai.validation.settings import Settings
from vllm.exceptions import VLLMValidationError
from vllm.validation.replay import Claim
from vllm.validation.rewrites import contradicted, declared_sampling, rewritten
from vllm.validation.wire.commitment import committed
from vllm_verify.differences import Difference
from vllm_verify.verdicts import CheckFailed, Effect, Reason
from vllm_verify.wire.request import SAMPLING_FIELDS

# A request's parts that reach the tokens only through the prompt or the grammar,
# which have hashes of their own. Any part that is not named here can change anything.
_DELIVERY_PARTS = {
    *("stop", "include_stop_str_in_output", "repetition_detection", "echo"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
    *("response_format", "structured_outputs", "parallel_tool_calls"),
    *("documents", "truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
}
# These steer the template and the parsers.
_PARSER_PARTS = {
    *("tools", "tool_choice", "reasoning_effort", "chat_template"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    "include_reasoning",
}
_STOP_ID_PARTS = {"stop_token_ids", "ignore_eos"}
_LOGIT_PARTS = {"logit_bias", "allowed_token_ids", "bad_words", "thinking_token_budget"}


class Comparison:
    def __init__(
        self,
        claim: Claim,
        rendered: Rendered,
        own: Profile | None,
        model: str | None = None,
    ) -> None:
        """`own` is this server's profile, if the request pins one. `model` is its
        name for the request's model."""
        self._claim, self._rendered, self._own = claim, rendered, own
        self._header = rendered.header()
        self._model_names = self._header["model"], model
        self.setup: dict[str, str] = self._header["setup"]
        self._their_setup = claim.artifact.setup
        self._their_request = committed(self._their_setup)
        own_sampling = declared_sampling(self._header["sampling"])
        self._other_sampling = contradicted(own_sampling, claim.artifact)
        self._settings = Settings(self._their_setup, self.setup, rendered)

    def differences(self) -> list[Difference]:
        """The gravest first. Under a pin, only what the pin cannot fix excuses."""
        found = list(self._claim.differences)
        found += [
            *self._model(),
            *self._sampling(),
            *self._prompt(),
            *self._request(),
            *self._settings.differences(),
        ]
        if own := self._own:
            if own.sha256 != self._claim.request.profile:
                reason = Reason.PROFILE_DIFFERS
                return [Difference(reason, own.not_pinned, Effect.ANYTHING)]
            if self._other_sampling:
                raise CheckFailed(
                    Reason.PARAMETER_MISMATCH,
                    f"The artifact's `{self._other_sampling[0]}` is not the pinned "
                    "profile's default.",
                )
            found = [replace(d, can_change=Effect.NOTHING) for d in found]
        unstable = list(self._unstable_prompt())
        return unstable + found if own else found + unstable

    async def as_executed(self) -> Rendered:
        """The request, sampled as the executor says it was."""
        rendered, answer = await self._with_their_sampling(), self._claim.answer
        # A relay may have asked for a stream.
        if not self._own and answer is not None and answer.chunk_sizes is not None:
            return replace(rendered, is_streamed=True)
        return rendered

    async def _with_their_sampling(self) -> Rendered:
        if not self._other_sampling:
            return self._rendered
        values = declared_sampling(self._claim.artifact.sampling)
        try:
            rendered = await self._rendered.with_sampling(
                values | {"top_k": int(min(values["top_k"], 2**62))}
            )
        except (ValueError, VLLMValidationError):
            rendered = self._rendered
        if rendered.params.temperature != values["temperature"] or (
            rendered is self._rendered
        ):
            raise CheckFailed(
                Reason.MALFORMED_EVIDENCE, "No server takes the artifact's `sampling`."
            )
        return rendered

    def _model(self) -> Iterator[Difference]:
        """Stage 1 holds the artifact to a request that names one. A pin fixes it."""
        if self._claim.request.model is None and not self._own:
            names = *self._model_names, *self._rendered.model_names
            if self._claim.artifact.model not in names:
                yield Difference(
                    Reason.MODEL_DIFFERS,
                    "The request names no `model`, and the artifact names another than "
                    "this server's.",
                    Effect.ANYTHING,
                )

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
                Effect.ANYTHING if self._is_other_prompt else Effect.TOKENS,
                withholds_honest=self._is_other_prompt,
            )
        if self._own and self._own.reads_clock and self._is_other_prompt:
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
                withholds_honest=name != "model",  # A relay may fill it in.
            )

    def _effect_of_part(self, name: str) -> Effect:
        if name in ("max_tokens", "n"):
            return Effect.NOTHING  # The checks go by the executor's.
        if name == "model":
            is_same = self._claim.artifact.model in self._model_names
            return Effect.NOTHING if is_same else Effect.ANYTHING
        if name in _LOGIT_PARTS:
            return Effect.TOKENS
        if name in _DELIVERY_PARTS:
            return Effect.DELIVERY
        if name in _PARSER_PARTS:
            return self._settings.effect_of_parsers
        if name in _STOP_ID_PARTS:
            return self._settings.effect_of_stop_ids
        return Effect.DELIVERY | Effect.TOKENS
