# SPDX-License-Identifier: Apache-2.0
"""/NAME/v1/..., which an app uses as its base URL."""

import json
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.http_exceptions import ContentEncodingError

from vllm_audit.answers.audited import ROUTES
from vllm_audit.config.fallbacks import BLOCKED, DIVERTED, destination
from vllm_audit.config.routers import routed, split_standing
from vllm_audit.config.settings import Config
from vllm_audit.gateway.added_fields import may_generate, why_uncheckable
from vllm_audit.gateway.exchange import Exchange
from vllm_audit.gateway.fallback import diverted, diverted_body
from vllm_audit.gateway.forwarding import (
    Downstream,
    Upstream,
    error_reply,
    stays_under_base,
)
from vllm_audit.gateway.planning import RequestPlanner
from vllm_audit.gateway.recorder import Recorder
from vllm_audit.gateway.spot_checks import SpotChecks
from vllm_verify.optional import how_to_install

MAX_REQUEST_BYTES = 64 * 2**20
_BLOCKED = (
    "The provider {} is blocked, because the auditor has strong evidence against it. "
    "The auditor's page has that evidence, and `vllm-audit dismiss` lifts the block."
)


@dataclass
class Gateway:
    config: Config
    http: aiohttp.ClientSession
    recorder: Recorder
    planner: RequestPlanner
    has_key: bool
    spot_checks: SpotChecks | None

    async def relay(self, request: web.Request) -> web.StreamResponse:
        name, path = request.match_info["name"], request.match_info["route"]
        if (asked := self.config.providers.get(name)) is None:
            return error_reply(404, f"No provider is named {name[:64]!r}.")
        if not stays_under_base(path):
            return error_reply(400, "A path may not have `..` in it.")
        target = destination(self.config.providers, name, self.recorder.is_stopped)
        if target is None:
            self.recorder.skip(name, BLOCKED)
            return error_reply(403, _BLOCKED.format(name))
        if is_diverted := target != name:
            self.recorder.skip(name, DIVERTED)
            name, request = target, diverted(request, target)
        provider = self.config.providers[name]
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return error_reply(413, f"The request is over {MAX_REQUEST_BYTES} bytes.")
        if is_diverted and (fields := _as_object(body)) is not None:
            body = diverted_body(fields, asked, provider)
        body = self._routed(name, body)
        upstream = Upstream(self.http, provider, request, self.has_key)
        try:
            if request.method == "POST" and (route := ROUTES.get(path)):
                if (fields := _as_object(body)) is None:
                    self.recorder.pass_unaudited(name, "unreadable_request")
                elif cause := why_uncheckable(fields, route):
                    self.recorder.pass_unaudited(name, cause)
                else:
                    plan = self.planner.plan(name, route, fields)
                    exchange = Exchange(
                        plan, request, upstream, self.recorder, self.spot_checks
                    )
                    return await exchange.run(body)
            elif may_generate(request.method, path):
                self.recorder.pass_unaudited(name, "other_route")
            async with await upstream.send(body) as reply:
                return await Downstream(request, reply).pass_rest()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__
            if isinstance(error.__cause__, ContentEncodingError):
                cause = "its reply cannot be unpacked as its `Content-Encoding` says"
            elif "Please install `Brotli`" in str(error):
                cause = f"its reply is in Brotli, so {how_to_install('brotli')}"
            return error_reply(502, f"The provider {name} failed: {cause}.")

    def _routed(self, name: str, body: bytes) -> bytes:
        """Tells a router which upstream to use, and which have passed the bound."""
        provider = self.config.providers[name]
        known = self.recorder.upstreams_of(name) if provider.avoids_frauds else []
        avoided = [split_standing(each.name)[1] for each in known if each.is_stopped]
        if (provider.upstream or avoided) and (fields := _as_object(body)) is not None:
            return json.dumps(routed(fields, provider.upstream, avoided)).encode()
        return body


def _as_object(body: bytes) -> Any:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None
