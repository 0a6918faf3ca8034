# SPDX-License-Identifier: Apache-2.0
"""Any server that gives the logprobs of a prompt, as a reference."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vllm_verify.client import Cause
from vllm_verify.references import Reference, Rendering
from vllm_verify.references.served import canary, discovery
from vllm_verify.references.served.backoff import RecentFailures
from vllm_verify.references.served.chats import (
    RENDER_SERVER,
    prompt_fields,
    with_one_system_turn,
    with_other_chat,
)
from vllm_verify.references.served.connection import (
    Connection,
    NotServed,
    ReferenceFailed,
    Refused,
    Unusable,
    decode,
)
from vllm_verify.references.served.listing import ModelNames, ServedModel
from vllm_verify.references.served.remote_tokenizer import SAMPLE, RemoteTokenizer
from vllm_verify.references.served.scorer import LONG_PROMPT, ScoredPrompt, Scorer
from vllm_verify.references.served.tokenizer import Tokenizer
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import BadRequest, CheckFailed, Reason
from vllm_verify.wire.logprobs import LogprobTable
from vllm_verify.wire.request import Job, SentRequest
from vllm_verify.wire.routes import Route

EXAMINED_EVERY_SECONDS = 900
_MOST_BYTES_AN_ANSWER = 2**22


@dataclass(frozen=True)
class Capabilities:
    """What a reference was found to have."""

    model: ServedModel
    context: int | None
    prompts: Tokenizer
    scorer: Scorer
    canary: canary.Canary


class ServedReference(Reference):
    def __init__(
        self,
        connection: Connection,
        *,
        model: str | None = None,
        own_name: str | None = None,
        tokenizer: Tokenizer | Connection | None = None,
        tolerance: float = 0.3,
    ) -> None:
        """`model` and `own_name` are its ModelNames. `tolerance` is by how many nats,
        on average, the reference may differ from itself."""
        self._connection, self._named = connection, tokenizer
        self.names, self._tolerance = ModelNames(model, own_name), tolerance
        self.address = connection.address
        self._capabilities: Capabilities | None = None
        self._examining = asyncio.Lock()
        self._due, self._identities = 0.0, dict[str, Any]()
        self._examinations = RecentFailures(60)
        self._passages = RecentFailures(3600, (NotServed,))

    @property
    def model(self) -> str | None:
        """The name that requests have, once that is known."""
        found = self._capabilities
        return self.names.in_requests(found.model if found else None)

    async def ready(self, at_once: bool = False) -> Capabilities:
        """Its CheckFailed says what the reference lacks. Unless it is to try `at_once`,
        a failure stands for a while."""
        async with self._examining:
            if self._capabilities is None or time.monotonic() >= self._due:
                with nullcontext() if at_once else self._examinations.trying():
                    found = self._capabilities or await self._discover()
                    await found.prompts.check()
                    await found.canary.examine()
                self._capabilities = found
                self._identities = dict(found.scorer.identities)
                self._due = time.monotonic() + EXAMINED_EVERY_SECONDS
            return self._capabilities

    async def confirm(self, tolerance: float | None = None) -> None:
        """Call it before anyone is blamed. The canary vouches only for the scores, and
        this for the prompts and the texts. `tolerance` is for this one answer."""
        try:
            await (capabilities := await self.ready()).prompts.check()
        except ReferenceFailed:
            self._due = 0
            raise
        if tolerance:
            capabilities.canary.hold_to(tolerance)

    async def render(self, job: Job, request: dict[str, Any]) -> Rendering:
        self.names.check(job, None)
        fields = prompt_fields(job.route, request)
        capabilities = await self.ready()
        self.names.check(job, capabilities.model)
        prompt = fields.get("prompt")
        if not isinstance(prompt, list):
            prompt = await _prompt(capabilities.prompts, job.route, fields)
        if not prompt:
            raise BadRequest("The prompt is empty.")
        tokenizer = capabilities.scorer.tokenizer
        return _Rendering(
            reference=self,
            request=job.request,
            fields=fields,
            prompt=prompt,
            prompt_length=len(prompt),
            vocabulary=tokenizer,
            vocab_size=tokenizer.size,
            context=capabilities.context,
            defaults=tokenizer.defaults,
            end_ids=tokenizer.end_ids | capabilities.prompts.end_ids,
            reads_clock=capabilities.prompts.reads_clock,
            prompt_end="".join(await tokenizer.texts(prompt[-2:])),
        )

    async def score(
        self, prompt: list[int], tokens: list[int], choice: int = 0, n: int = 1
    ) -> Lists:
        """The rows end before the first token that cannot be sent."""
        capabilities, whole = await self.ready(), prompt + tokens
        scorer = capabilities.scorer
        if capabilities.context and len(whole) > capabilities.context:
            raise CheckFailed(
                Reason.LIMIT_EXCEEDED,
                "The prompt and answer are longer than the reference's "
                f"{capabilities.context:,} tokens.",
            )
        if capabilities.context:  # It has to generate one.
            whole = whole[: capabilities.context - 1]
        count = await scorer.sendable(whole)
        if count < len(prompt) and await scorer.sendable(prompt) < len(prompt):
            raise CheckFailed(
                Reason.LIMIT_EXCEEDED,
                "The reference takes only text, and would split this prompt otherwise.",
            )
        rows = LogprobTable.empty(0, scorer.dialect.width)
        if count > len(prompt):
            await self._connection.budget.admit(count, count - len(prompt), choice, n)
            with self._passages.trying(hash(tuple(whole))):
                rows = await self._score(ScoredPrompt(whole[:count], len(prompt)))
        scorer.tokenizer.notice(rows.ids)
        return await asyncio.to_thread(Lists.of_raw, *rows, scorer.tokenizer.size)

    async def answer(self, request: dict[str, Any]) -> Any:
        """Its own answer to a chat request."""
        capabilities = await self.ready()
        body = request | {"model": capabilities.model.name}
        if capabilities.scorer.dialect.takes_extras:
            # A part of a character has no name.
            body["return_tokens_as_token_ids"] = True
        content = await self._connection.buy(
            Route.CHAT, body, request["max_tokens"], _MOST_BYTES_AN_ANSWER
        )
        return decode(content, dict, Route.CHAT)

    async def _score(self, passage: ScoredPrompt) -> LogprobTable:
        """The canary goes with every answer, so no score of another model gets out."""
        assert self._capabilities is not None
        scorer, control = self._capabilities.scorer, self._capabilities.canary
        try:
            skips = passage.start > LONG_PROMPT and await control.can_skip()
            rows, control_rows = await scorer.score(
                passage, control.passage, skips=skips
            )
            control.compare(control_rows)
        except NotServed:
            raise
        except ReferenceFailed as failure:
            if isinstance(failure, Refused) and failure.cause is Cause.REFUSED:
                control.compare(*await scorer.score(control.passage))
                raise failure.of_one_answer() from None
            self._due = 0
            raise
        if scorer.identities != self._identities:
            self._due = 0
            await self.ready()
        return rows

    async def _discover(self) -> Capabilities:
        connection, named = self._connection, self._named
        model = await self.names.find(connection)
        remote = await RemoteTokenizer.find(connection, model.name)
        if isinstance(named, Connection):
            named = await discovery.tokenizer_at(named)
        # The reference's own template is likelier to be right, and ours is quicker.
        prompts = remote if remote and remote.renders_chats else named or remote
        tokenizer = named or remote
        if prompts is None or tokenizer is None:
            raise Unusable(
                f"gives no /tokenize and /detokenize for {model.name}. Check its key "
                "and the model's name, or name the tokenizer with --tokenizer."
            )
        if await prompts.encode(SAMPLE) != await tokenizer.encode(SAMPLE):
            raise ReferenceFailed("has another tokenizer than --tokenizer names.")
        is_rendered = prompts.renders_chats
        if not is_rendered and await discovery.takes_chats(connection, model.name):
            raise Unusable(f"gives no chat template for {model.name}. {RENDER_SERVER}")

        async def started(text: str) -> list[int]:
            return await prompts.prompt({"prompt": text, "add_special_tokens": True})

        trial = await started(discovery.TRIAL_TEXT)
        has_start = trial[0] != (await tokenizer.encode(discovery.TRIAL_TEXT))[0]
        speaking = partial(Scorer, connection, model.name, tokenizer)
        start = trial[0] if has_start else None
        scorer = await discovery.find_scorer(speaking, trial, start)
        own = canary.Canary(scorer, await started(canary.TEXT), self._tolerance)
        context = model.context or prompts.context
        return Capabilities(model, context, prompts, scorer, own)


@dataclass(kw_only=True)
class _Rendering(Rendering):
    reference: ServedReference
    request: SentRequest
    prompt: list[int]
    fields: dict[str, Any]
    scores_other_prompts: bool = True

    async def templated(self, chat: dict[str, Any]) -> list[int] | None:
        if "messages" not in self.fields:
            return None
        prompts = (await self.reference.ready()).prompts
        try:
            return await prompts.prompt(with_other_chat(self.fields, chat))
        except BadRequest:
            return None

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        own = self.request
        return await self.reference.score(self.prompt, tokens, own.choice, own.n)


async def _prompt(
    prompts: Tokenizer, route: Route, fields: dict[str, Any]
) -> list[int]:
    try:
        return await prompts.prompt(fields)
    except BadRequest:
        if route is not Route.MESSAGES:
            raise
    # As vLLM does on this route, for a template that takes no later system turn.
    return await prompts.prompt(with_one_system_turn(fields))
