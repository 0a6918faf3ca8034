# SPDX-License-Identifier: Apache-2.0
"""Toy engines as providers over HTTP, beside a validator at the default options."""

from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.toy_models import Json, ToyEngine
from tests.support.watching import default_judge


@dataclass
class ToyProviders:
    engines: dict[str, ToyEngine]
    edit: Callable[[Json], None] = lambda response: None
    requests: list[tuple[Json, dict[str, str]]] = field(default_factory=list)
    """With their headers."""

    def app(self) -> web.Application:
        judge = default_judge()

        async def validate(http: web.Request) -> web.Response:
            result = await judge.validate(await http.json())
            return web.json_response(text=result.model_dump_json())

        app = web.Application()
        app.router.add_post("/{name}/v1/chat/completions", self._chat)
        app.router.add_post("/v1/chat/completions/validate", validate)
        return app

    async def _chat(self, http: web.Request) -> web.Response:
        self.requests.append((request := await http.json(), dict(http.headers)))
        self.edit(response := self.engines[http.match_info["name"]].answer(request))
        return web.json_response(response)
