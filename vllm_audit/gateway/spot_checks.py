# SPDX-License-Identifier: Apache-2.0
"""Sends greedy requests of its own, where the app's answers cannot earn `ok`.

Each follows one request of an app, and goes where that went, with its key. It has that
request's prompt, or one of ours or of the baseline's, so no app's key ever carries
another's prompt.
"""

import asyncio
import json
import time
import uuid
from collections import Counter
from collections.abc import Callable

import aiohttp

from vllm_audit.checking.background import warn
from vllm_audit.config.routers import routed, split_standing
from vllm_audit.gateway.added_fields import ProviderRequest
from vllm_audit.gateway.capture import sample_of
from vllm_audit.gateway.forwarding import Upstream
from vllm_audit.gateway.planning import Plan, RequestPlanner
from vllm_audit.gateway.recorder import Recorder
from vllm_audit.gateway.reply_filter import ReplyFilter
from vllm_audit.gateway.spot_requests import app_prompt, baseline_request, spot_request
from vllm_audit.standing.spot_costs import SHARE, TOKENS_TO_A_STATE, SpotCosts
from vllm_audit.standing.summary import Summary
from vllm_verify.client import read_body
from vllm_verify.evidence.ledger import MAX_MODELS, name_in_ledger
from vllm_verify.references.chat.baseline import BaselineReference
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.routes import Route

# Past the 1 that clears a model, so that one odd answer does not undo that.
_ENOUGH_PROGRESS = 1.5
_REPLY_SECONDS, _VERDICT_SECONDS, _PAUSE_AFTER_FAILURE_SECONDS = 300, 600, 300
_MOST_REPLY_BYTES, _MOST_PROMPTS_KEPT = 2**24, 10_000


class SpotChecks:
    def __init__(
        self,
        recorder: Recorder,
        planner: RequestPlanner,
        baseline_for: Callable[[str], BaselineReference | None],
    ) -> None:
        self._recorder, self._planner = recorder, planner
        self._baseline_for = baseline_for
        self._running: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._credit: Counter[str] = Counter()
        """In hundredths of a token, from each provider's traffic."""
        self._used_prompts: set[str] = set()

    def follow(
        self, name: str, plan: Plan, upstream: Upstream, billed_tokens: int
    ) -> None:
        """Call it when a request of an app has been answered, for that standing."""
        model = plan.outgoing.original.get("model")
        earned = self._credit[name] + round(100 * SHARE * billed_tokens)
        self._credit[name] = min(earned, 100 * TOKENS_TO_A_STATE)
        key = name, name_in_ledger(model)
        running = sum(provider == name for provider, _ in self._running)
        if key not in self._running and running < MAX_MODELS:
            work = self._run(*key, plan, upstream)
            self._running[key] = task = asyncio.create_task(work)
            task.add_done_callback(lambda _: self._running.pop(key))

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _run(self, name: str, model: str, like: Plan, upstream: Upstream) -> None:
        baseline = self._baseline_for(like.provider.models.get(model, model))
        original, has_begun = like.outgoing.original, False
        route = Route.CHAT if baseline else like.outgoing.route
        prompt = app_prompt(original, like.outgoing.route)
        provider, only = split_standing(name)
        upstream = upstream.for_another_request(route)
        while summary := await self._once_judged(name):
            key = hash_value([name, model, prompt])
            if not baseline:
                is_used = original.get("temperature") == 0 or key in self._used_prompts
                unused = None if is_used else prompt
                request, most = spot_request(original, route, unused)
            elif left := baseline.unasked(summary.standing.asked_of(baseline.id)):
                request, most = baseline_request(original, left[0])
            else:
                return
            record = summary.standing.ledger.models.get(model)
            if not has_begun and record and not record.answers_without_gain:
                return  # The app's own answers will do.
            is_free = _lacks_state(summary, model) and most <= _room(summary)
            if not is_free and 100 * most > self._credit[name]:
                return
            if len(self._used_prompts) >= _MOST_PROMPTS_KEPT:
                self._used_prompts.clear()
            self._used_prompts.add(key)
            # To name it gives a spot check away, so only where there is a choice.
            if only and len(self._recorder.upstreams_of(provider)) > 1:
                request = routed(request, only)
            plan = self._planner.plan(provider, route, request)
            if (sent := await self._send(name, plan, upstream, most)) is None:
                return await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
            answered_by, costs = sent
            if not is_free:
                self._credit[name] -= 100 * costs.tokens
                costs.tokens_from_share = costs.tokens
            self._recorder.count(name, costs.as_counters())
            if answered_by != name:  # More would bring this standing no nearer.
                return
            has_begun = True

    async def _once_judged(self, name: str) -> Summary | None:
        """When the answers that wait now have their verdicts. None if they get none."""
        summary = await self._recorder.next_summary(name)
        due, deadline = None, time.monotonic() + _VERDICT_SECONDS
        while summary and not summary.waiting and time.monotonic() < deadline:
            due = due or summary.standing.checked + summary.pending
            if not summary.pending or summary.standing.checked >= due:
                is_open = summary.standing.checked and not summary.is_stopped
                return summary if is_open else None
            summary = await self._recorder.next_summary(name)
        return None

    async def _send(
        self, name: str, plan: Plan, upstream: Upstream, most: int
    ) -> tuple[str, SpotCosts] | None:
        """Returns the standing that got the answer, and the costs. What the gateway
        adds may be refused, so a second try adds nothing."""
        first, problem = plan.outgoing, ""
        bare = ProviderRequest(first.original, first.route)
        for outgoing in [first, bare] if first.added else [first]:
            reply_filter = ReplyFilter(outgoing)
            try:
                async with asyncio.timeout(_REPLY_SECONDS):
                    reply = await upstream.send(json.dumps(outgoing.sent).encode())
                    async with reply:
                        body = await read_body(reply, _MOST_REPLY_BYTES)
            except (aiohttp.ClientError, TimeoutError) as error:
                # It may have been billed all the same.
                self._recorder.count(name, SpotCosts(tokens=most).as_counters())
                problem = type(error).__name__
                break
            reply_filter.stripped(body)
            if reply.status < 300 and not reply_filter.is_error:
                names, text = self._recorder.names, body.decode(errors="replace")
                standing = names.of(plan.key[0], outgoing.sent, reply_filter.upstream)
                answer = sample_of(standing, plan, reply_filter, text, True)
                answer = upstream.stamped(answer, reply)
                await self._recorder.save(answer, len(body), uuid.uuid4().hex)
                billed = reply_filter.billed
                return standing, SpotCosts(1, sum(billed) or most, billed[1])
            problem = f"it answered {reply.status}"
            if reply.status not in (400, 409, 422):
                break
        warn(f"A spot check of {name} failed", problem)
        return None


def _lacks_state(summary: Summary, model: str) -> bool:
    ledger = summary.standing.ledger
    if (record := ledger.models.get(model)) is None:
        return True
    if record.accused_by:  # Only greedy tokens can tell speculation from an error.
        is_open = record.accused_by == "seed" and not record.has_kept_to_seed
        return is_open and not record.accuses("greedy")
    return record.progress < _ENOUGH_PROGRESS or bool(ledger.open_suspects(record))


def _room(summary: Summary) -> int:
    """Each model gets its tokens, and so does each new ledger."""
    models, spent = max(len(summary.standing.ledger.models), 1), summary.spot_checks
    allowed = TOKENS_TO_A_STATE * models * summary.actions.ledger
    return allowed - (spent.tokens - spent.tokens_from_share)
