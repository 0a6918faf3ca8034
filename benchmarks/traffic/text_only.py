# SPDX-License-Identifier: Apache-2.0
"""A provider that takes no seed, and gives no token ids or logprobs."""

from contextlib import AbstractContextManager

import aiohttp
from aiohttp import web

from tests.support.stand_ins import serving

_IGNORED = "seed", "return_token_ids", "logprobs", "top_logprobs"


def text_only(url: str) -> AbstractContextManager[str]:
    async def relay(request: web.Request) -> web.Response:
        fields = {k: v for k, v in (await request.json()).items() if k not in _IGNORED}
        async with aiohttp.request(
            "POST",
            url + request.path,
            json=fields,
            headers={"Authorization": request.headers["Authorization"]},
            timeout=aiohttp.ClientTimeout(),
        ) as reply:
            body, kind = await reply.read(), reply.content_type
        return web.Response(status=reply.status, body=body, content_type=kind)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", relay)
    return serving(app)
