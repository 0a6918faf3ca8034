# SPDX-License-Identifier: Apache-2.0
"""One auditor in front of many providers, so that each case has one of its own."""

import json
from contextlib import contextmanager

from aiohttp import web

from tests.audit.asking import post
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.stand_ins import StandIn, serving, standing_in

_PLAIN_PROVIDERS = 100


class Provider(StandIn):
    """`received` has every request, also those that a misbehaviour takes."""

    def __init__(self, name):
        super().__init__()
        self.name, self.received = name, []

    async def handle(self, http):
        if http.path.endswith("/validation/profile"):
            return await self._profile(http)
        self.received.append(await http.json() if http.body_exists else {})
        return await self._chat(http)

    def replies(self, body, kind="application/json", status=200, headers=None):
        async def reply(_):
            return web.Response(
                body=body, content_type=kind, status=status, headers=headers
            )

        self.misbehaviour = reply

    def refuses(self, when, status=400, body='{"error": "No"}', kind="text/plain"):
        async def reply(http):
            if when(await http.json()):
                return web.Response(text=body, status=status, content_type=kind)
            return await self.answer(http)

        self.misbehaviour = reply

    def ask(self, content="Hi", **fields):
        return post(self.auditor, content, self.name, user=self.name, **fields)

    def standing(self):
        return self.auditor.provider(self.name)

    def skipped(self):
        return eventually(lambda: self.standing()["skipped"], 30)

    def samples(self, count):
        """As the validator got them, in the order of their prompts."""
        self.auditor.checked(self.name, count)
        bodies = self.validator.validated
        own = [body for body in bodies if body["request"].get("user") == self.name]
        return sorted(own, key=lambda body: str(body["request"]["messages"]))


@contextmanager
def field_of_providers(folder, settings, *options):
    """Yields what gives out a provider: a plain one, or one that `settings` names."""
    plain = [f"p{index}" for index in range(_PLAIN_PROVIDERS)]
    providers = {name: Provider(name) for name in (*plain, *settings)}

    async def handle(http):
        return await providers[http.match_info["name"]].handle(http)

    app = web.Application()
    app.router.add_route("*", "/{name}/v1/{route:.*}", handle)
    with serving(app) as url, standing_in() as validator:
        lines = []
        for name in providers:
            own = {"url": f"{url}/{name}/v1", **settings.get(name, {})}
            lines.append(f"[providers.{name}]")
            lines += (f"{key} = {json.dumps(value)}" for key, value in own.items())
        (folder / "a.toml").write_text("\n".join(lines))
        options += "--config", "a.toml", "--validator", validator.url
        with Auditor(folder, "serve", *EVERY_ANSWER, *options) as auditor:

            def give(name=None):
                provider = providers[name or plain.pop()]
                provider.auditor, provider.validator = auditor, validator
                return provider

            yield give
