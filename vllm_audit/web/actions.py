# SPDX-License-Identifier: Apache-2.0
"""What the page's buttons do. They are POSTs, which `access.guard` takes from no other
site."""

import asyncio
import tempfile
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from vllm_audit.bundle.exporting import export, file_name_for
from vllm_audit.config.routers import StandingName
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.dismissals import dismiss
from vllm_audit.web.html_replies import HEADERS, problem_page
from vllm_verify.cli.exits import CommandError

_MOST_FORM_BYTES = 2**16


class _Form(BaseModel):
    provider: StandingName
    note: str = ""
    own_prompts: bool = False
    ledger: int | None = Field(default=None, ge=1, lt=2**31)
    """The one that the page showed, so that a second click closes no second one."""


class Actions:
    def __init__(self, config: Config, db: Database) -> None:
        self._config, self._db = config, db
        self._exporting = asyncio.Semaphore(2)

    def routes(self) -> list[web.RouteDef]:
        names = "export", "dismiss", "judge-again"
        return [web.post(f"/actions/{n}", partial(self._handle, n)) for n in names]

    async def _handle(self, action: str, request: web.Request) -> web.StreamResponse:
        try:
            form = await _read_form(request)
            if action == "export":
                return await self._export(request, form)
            own = form.provider, form.note, action == "judge-again"
            await asyncio.to_thread(
                dismiss, self._db, self._config, *own, expected=form.ledger
            )
            return web.Response(status=303, headers={"Location": "/"})
        except CommandError as error:
            status, message = 400, str(error)
        except DatabaseDown:
            status, message = 503, "The database is down."
        return problem_page(status, "Nothing was done", message)

    async def _export(self, request: web.Request, form: _Form) -> web.StreamResponse:
        async with self._exporting:  # Each judges its answers again.
            with tempfile.TemporaryFile() as file:
                name = file_name_for(form.provider)
                own = form.provider, form.ledger, form.own_prompts, file, name
                await asyncio.to_thread(export, self._db, *own)
                response = web.StreamResponse(headers=HEADERS)
                response.content_type = "application/zip"
                response.content_length = file.tell()
                saving = f'attachment; filename="{name}"'
                response.headers["Content-Disposition"] = saving
                await response.prepare(request)
                file.seek(0)
                while part := await asyncio.to_thread(file.read, 2**20):
                    await response.write(part)
        return response


async def _read_form(request: web.Request) -> _Form:
    try:
        fields: Any = await request.clone(client_max_size=_MOST_FORM_BYTES).post()
        return _Form.model_validate(dict(fields))
    except ValidationError as error:
        first = error.errors()[0]
        raise CommandError(
            f"The field `{first['loc'][0]}` is wrong: {first['msg']}."
        ) from None
    except (ValueError, LookupError):
        raise CommandError("The form cannot be read.") from None
