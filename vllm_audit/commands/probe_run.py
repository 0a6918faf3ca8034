# SPDX-License-Identifier: Apache-2.0
"""One run of a probe, which sends its own prompts through a gateway of its own."""

import asyncio
import secrets
from bisect import bisect_right
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, zip_longest
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from tqdm.auto import tqdm

from vllm_audit.commands.service import Service, running
from vllm_audit.config.routers import split_standing
from vllm_audit.config.settings import Config, secret
from vllm_audit.probing import questions
from vllm_audit.probing.agreement import CAVEAT, Agreement
from vllm_audit.probing.buyer import Buyer, ProviderFailed
from vllm_audit.probing.fault_requests import fault_requests
from vllm_audit.probing.questions import AT_ONCE, TOKENS_BESIDE_PEERS
from vllm_audit.probing.results import ProbeResult
from vllm_audit.probing.stopping import is_known
from vllm_audit.standing.error_picture import error_picture
from vllm_audit.standing.reference_notes import MAKE_ANOTHER, USED_UP
from vllm_audit.standing.summary import Summary
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import Client
from vllm_verify.references.own_prompts import make_question
from vllm_verify.verdicts import CheckFailed
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.shapes import Json

_REPLY_SECONDS = 180
_MEND = "Fix that, and run the probe again."
_GO_ON = "Run the probe again, which goes on from here, or give it a larger --budget."
_BESIDE_PEERS = f"With no reference, they were compared with each other. {CAVEAT}"
_BY_SCORES = "The real model scored every token of their answers."
_BY_CHATS = (
    "Their greedy answers were compared with the reference's own, each up to the "
    "first token that differs."
)


async def probe_providers(
    config: Config,
    names: list[str],
    model: str | None,
    budget: int,
    is_kept: bool = True,
) -> ProbeResult:
    """`is_kept` is whether the answers go to the config's database."""
    if not names or not config.concurrency:
        raise CommandError("A probe needs a --provider NAME=URL.")
    if not config.can_judge and len(names) < 2:
        raise CommandError(
            "There is nothing to compare with. Add a --reference, a --baseline, a "
            "--validator, or more providers."
        )
    for name in names:  # A missing key is found now, and not in a request.
        secret(config.providers[name].api_key_env)
    if budget < 1:
        raise CommandError("--budget must be at least 1.")
    config = config.model_copy(deep=True)
    # It asks each provider itself, whatever that has been found to be.
    for provider in config.providers.values():
        provider.fallback, provider.block = None, False
    config.spot_checks, config.sample_rate = False, config.can_judge
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        # The thread of a cancelled task may still be writing there.
        stack.push_async_callback(asyncio.get_running_loop().shutdown_default_executor)
        if not (is_kept and config.can_judge):
            config.db = f"sqlite:///{folder}/probe.db"
        service = await stack.enter_async_context(running(config, is_one_run=True))
        total = budget * len(names)
        with tqdm(total=total, unit="token", disable=None, leave=False) as bar:
            return await _Run(service, budget, bar).run(names, model)


@dataclass
class _Run:
    service: Service
    budget: int
    bar: Any
    buyers: dict[str, Buyer] = field(default_factory=dict)
    _sources: dict[str, questions.ChatQuestions] = field(default_factory=dict)
    _fault_requests: list[Json] = field(default_factory=fault_requests)

    async def run(self, names: list[str], model: str | None) -> ProbeResult:
        service, key = self.service, secrets.token_hex(16)
        self.bar.set_description("Trying the reference")
        await service.local.require_ready()  # Before anything is bought.
        self.bar.set_description("Asking")
        gateway = await service.listen("127.0.0.1", 0, key)
        headers = {"Authorization": f"Bearer {key}"}
        for name in names:
            base = f"{gateway}/{quote(name)}/v1"
            client = Client(service.http, base, headers, _REPLY_SECONDS)
            self.buyers[name] = Buyer(name, client)
        await self._for_each(partial(self._find_model, model))
        agreement = None
        if service.config.can_judge:
            await self._for_each(self._compare_with_reference)
        else:
            agreement = await self._compare_with_each_other()
            await self._for_each(self._try_faults)
        await service.worker.finish(self.buyers)
        return await self._result(agreement)

    async def _for_each(self, step: Callable[[Buyer], Awaitable[None]]) -> None:
        """One that fails is left out from then on."""

        async def attempt(buyer: Buyer) -> None:
            try:
                await step(buyer)
            except ProviderFailed as failure:
                buyer.problem = str(failure)
            except CheckFailed as failure:
                buyer.problem = failure.detail

        working = (buyer for buyer in self.buyers.values() if not buyer.problem)
        await asyncio.gather(*map(attempt, working))

    async def _find_model(self, model: str | None, buyer: Buyer) -> None:
        """A provider sells the reference's model, whatever it calls that."""
        names = self.service.config.providers[buyer.name].models
        known = self.service.local.models
        own = (name for name, shared in names.items() if shared in (model, "", *known))
        if chosen := next(own, model):
            buyer.model = chosen
        else:
            listed = await buyer.list_models()
            buyer.model = next((name for name in listed if name in known), listed[0])
            if len(listed) == 1 and not self.service.config.validators:
                names.setdefault(buyer.model, "")
        if names.get(buyer.model) == "":
            names[buyer.model] = known[0] if len(known) == 1 else buyer.model

    async def _ask(self, buyer: Buyer, requests: list[Json]) -> list[BareAnswer | None]:
        answers = await buyer.ask_all(requests)
        spent = (min(each.output_tokens, self.budget) for each in self.buyers.values())
        self.bar.update(sum(spent) - self.bar.n)
        return answers

    async def _compare_with_reference(self, buyer: Buyer) -> None:
        summaries = partial(self.service.summaries, [buyer.name])
        first = await summaries()
        source = aiter(self._questions_for(buyer, first))
        await self._ask_until_known(buyer, source, first)
        if not buyer.output_tokens:
            buyer.problem = USED_UP
            return
        if any(own.state == "fraud" for own in await summaries()):
            return
        await self._try_faults(buyer)
        await self.service.until_checked(buyer.name)
        # Those that the reference could not judge may have cost it its `ok`.
        if any(own.state == "unchecked" for own in await summaries() if own.answers):
            await self._ask_until_known(buyer, source, first)

    async def _ask_until_known(
        self, buyer: Buyer, source: AsyncIterator[Json], first: list[Summary]
    ) -> None:
        summaries = partial(self.service.summaries, [buyer.name])
        before = await summaries()
        while requests := await questions.take(source, AT_ONCE, self._room(buyer)):
            await self._ask(buyer, requests)
            are_checked = await self.service.until_checked(buyer.name)
            found = await summaries()
            if not are_checked:
                raise ProviderFailed(found[0].why)
            if is_known(first, before, found, buyer.output_tokens):
                return
            before = found

    async def _try_faults(self, buyer: Buyer) -> None:
        """As many as the budget has room for."""
        costs = accumulate(request["max_tokens"] for request in self._fault_requests)
        count = bisect_right(list(costs), self._room(buyer))
        for start in range(0, count, AT_ONCE):
            await buyer.try_all(self._fault_requests[:count][start : start + AT_ONCE])

    def _room(self, buyer: Buyer) -> int:
        return self.budget - buyer.output_tokens

    def _questions_for(self, buyer: Buyer, known: list[Summary]) -> AsyncIterable[Json]:
        names = self.service.config.providers[buyer.name].models
        local, model = self.service.local, names.get(buyer.model, buyer.model)
        if own := local.baseline_for(model):
            asked = {n for each in known for n in each.standing.asked_of(own.id)}
            return questions.of_baseline(own.unasked(asked), own.baseline.noise_nats)
        if chatting := local.chatting_for(model):
            return self._sources.setdefault(model, questions.ChatQuestions(chatting))
        return questions.for_scoring()

    async def _compare_with_each_other(self) -> Agreement:
        agreement = Agreement(list(self.buyers), self.service.config.precision)
        answers: dict[str, list[BareAnswer | None]] = {}

        def room(buyer: Buyer) -> int:
            is_open = not buyer.problem and not agreement.is_known(buyer.name)
            return is_open * self._room(buyer) // TOKENS_BESIDE_PEERS

        async def ask(requests: list[Json], buyer: Buyer) -> None:
            if own := requests[: max(room(buyer), 0)]:
                answers[buyer.name] = await self._ask(buyer, own)

        while sum(room(buyer) > 0 for buyer in self.buyers.values()) > 1:
            fresh = (make_question() for _ in range(AT_ONCE))
            answers.clear()
            await self._for_each(
                partial(ask, [questions.greedy(q, TOKENS_BESIDE_PEERS) for q in fresh])
            )
            for row in zip_longest(*answers.values()):
                agreement.add(dict(zip(answers, row, strict=True)))
            agreement.names = [n for n, own in self.buyers.items() if not own.problem]
        return agreement

    async def _result(self, agreement: Agreement | None) -> ProbeResult:
        await self.service.recorder.close()  # It has findings of its own.
        summaries = await self.service.summaries(self.buyers)
        rows = []
        for summary in summaries:
            row, buyer = summary.as_json(), self.buyers[split_standing(summary.name)[0]]
            if is_own := summary.name == buyer.name:  # And not an upstream's.
                row |= buyer.as_json()
            if row["state"] in ("ok", "unchecked") and buyer.problem:
                # An earlier run's `ok` does not speak for this one.
                step = MAKE_ANOTHER if buyer.problem == USED_UP else _MEND
                row |= {"state": "unchecked", "why": buyer.problem, "next_step": step}
            elif row["state"] == "unchecked" and agreement and is_own:
                row |= agreement.as_json(buyer.name)
            elif row["state"] == "unchecked" and self._room(buyer) <= 0:
                row["next_step"] = _GO_ON
            rows.append(row)
        basis = _BY_CHATS if self.service.local.limits else _BY_SCORES
        pictures = {summary.name: error_picture(summary) for summary in summaries}
        return ProbeResult(rows, _BESIDE_PEERS if agreement else basis, pictures)
