# SPDX-License-Identifier: Apache-2.0
"""The light validator: the fork's /validate routes, with a reference for an engine."""

from asyncio import to_thread
from functools import partial

from aiohttp import web

from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.config.settings import Config
from vllm_audit.web.access import guard
from vllm_verify.admission import Slots, refusal
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.document import decode_metered
from vllm_verify.wire.routes import Route


def validator_app(
    local: LocalValidator, config: Config, key: str | None
) -> web.Application:
    slots, check = Slots(config.concurrency), guard(key)

    async def validate(route: Route, request: web.Request) -> web.Response:
        try:
            if request.content_type != "application/json":
                raise BadRequest("The Content-Type must be application/json.")
            parts, declared = request.content.iter_any(), request.content_length or 0
            async with slots.hold_body(parts, declared) as data, slots.hold():
                result = await local.judge(await to_thread(decode_metered, data), route)
                hold_to_lines(result, config.precision)
                return web.json_response(text=await to_thread(result.model_dump_json))
        except BadRequest as error:
            message, kind, status, headers = refusal(error)
            said = {"message": message, "type": kind, "param": None, "code": status}
            return web.json_response({"error": said}, status=status, headers=headers)

    async def models(_: web.Request) -> web.Response:
        cards = [{"id": name, "object": "model"} for name in local.models]
        return web.json_response({"object": "list", "data": cards})

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.router.add_get("/health", health)  # With no key, as vLLM has it.
    app.router.add_get("/v1/models", partial(check, handler=models))
    for route in Route:
        handler = partial(validate, route)
        app.router.add_post(f"{route}/validate", partial(check, handler=handler))
    return app
