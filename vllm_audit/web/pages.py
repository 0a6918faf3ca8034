# SPDX-License-Identifier: Apache-2.0
"""The routes that read the ledger. Each does its work in a thread."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from vllm_audit.bundle.selection import saved_record
from vllm_audit.config.settings import Config
from vllm_audit.gateway.forwarding import error_reply
from vllm_audit.store import listing, standings
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.reference_budget import spent
from vllm_audit.web import answer, commands
from vllm_audit.web.auditor_health import AuditorHealth
from vllm_audit.web.chart import Chart
from vllm_audit.web.error_charts import charts_of
from vllm_audit.web.filters import Query
from vllm_audit.web.headline import gravest_first, headline, is_gone
from vllm_audit.web.html_replies import HEADERS, page, problem_page
from vllm_audit.web.metrics import Metrics
from vllm_audit.web.models import models_of, worst_answer
from vllm_verify.verdicts import BadRequest

_RECENT = 8
_NO_ANSWER = (
    "No answer has this id. Only a sample of the answers is stored, and the oldest "
    "leave the list after `keep_verdicts` more."
)


class Pages:
    def __init__(self, config: Config, db: Database) -> None:
        self._config, self._db, self._started_at = config, db, time.time()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(path, _in_thread(handler))
            for path, handler in {
                "/": self._overview,
                "/providers/{provider:.+}": self._provider,
                "/answers": self._answers,
                "/answers/{id:[^/]+}.json": self._download,
                "/answers/{id:[^/]*}": self._answer,
                "/api/providers": self._providers,
                "/metrics": self._metrics,
            }.items()
        ]

    def _read(self) -> standings.Overview:
        return standings.overview(self._db, self._config.providers)

    def _providers(self, _: web.Request) -> web.Response:
        summaries, validators = self._read()
        found = {
            "providers": [summary.as_json() for summary in summaries],
            "validators": [health.as_json() for health in validators],
            "references": spent(self._db, self._config.references),
        }
        return web.json_response(found)

    def _metrics(self, _: web.Request) -> web.Response:
        references = spent(self._db, self._config.references)
        text = generate_latest(Metrics(self._read(), references))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _last_verdicts(self) -> dict[str, list[Any]]:
        of_provider = defaultdict(list)
        for row in listing.last_verdicts(self._db):
            of_provider[row.provider].append(row)
        return of_provider

    def _overview(self, _: web.Request) -> web.Response:
        config, overview = self._config, self._read()
        references, last = spent(self._db, config.references), self._last_verdicts()
        auditor = AuditorHealth.of(config, overview, references)
        gone = {
            s.name for s in overview.providers if is_gone(s, config, self._started_at)
        }
        ordered = gravest_first(overview.providers, gone)
        return page(
            "overview.html",
            headline=headline([s for s in ordered if s.name not in gone], auditor),
            gone=gone,
            providers=[
                (s, models_of(s, last[s.name]), worst_answer(s, last[s.name]))
                for s in ordered
            ],
            auditor=auditor,
            references=references,
            config=config,
        )

    def _provider(self, request: web.Request) -> web.Response:
        name, summaries = request.match_info["provider"], self._read().providers
        if (summary := next((s for s in summaries if s.name == name), None)) is None:
            message = "No provider has this name."
            return _problem(request, 404, "No such provider", message)
        history = standings.history(self._db, summary, self._config.keep_verdicts)
        last = self._last_verdicts()[name]
        return page(
            "provider.html",
            summary=summary,
            models=models_of(summary, last),
            worst=worst_answer(summary, last),
            history=history,
            is_gone=is_gone(summary, self._config, self._started_at),
            probe=commands.to_probe(self._config, summary),
            error_charts=list(charts_of(summary)),
            chart=Chart.of(history, summary.standing.ledger.threshold),
            recent=listing.find(self._db, listing.AnswerFilters(name), _RECENT).rows,
        )

    def _answers(self, request: web.Request) -> web.Response:
        try:
            query = Query.read(request.query)
        except BadRequest as error:
            return _problem(request, 400, "These filters cannot be used", str(error))
        last = listing.last_verdicts(self._db)
        names = {*self._config.providers, *listing.provider_names(self._db)}
        return page(
            "answers.html",
            query=query,
            found=listing.find(self._db, query.filters()),
            providers=sorted(filter(None, {query.provider, *names})),
            models=sorted(filter(None, {query.model, *(r.model_name for r in last)})),
            config=self._config,
        )

    def _find(self, request: web.Request) -> standings.StoredAnswer | None:
        answer_id = request.match_info["id"].lower()
        if not (answer_id.isascii() and answer_id.isalnum()):
            return None
        return standings.find_answer(self._db, listing.whole_id(self._db, answer_id))

    def _answer(self, request: web.Request) -> web.Response:
        if (stored := self._find(request)) is None:
            return _problem(request, 404, "No such answer", _NO_ANSWER)
        return page(
            "answer.html",
            **answer.values_of(stored, request.query.get("choice", "")),
            command=stored.sample and commands.to_check(self._config, stored),
            is_dismissed=listing.is_dismissed(self._db, stored.row),
            config=self._config,
        )

    def _download(self, request: web.Request) -> web.Response:
        if (stored := self._find(request)) is None or stored.sample is None:
            message = "No answer with this id is kept."
            return _problem(request, 404, "Nothing to download", message)
        record = saved_record(stored)
        saving = {"Content-Disposition": f'attachment; filename="{stored.row.id}.json"'}
        return web.json_response(text=json.dumps(record) + "\n", headers=saving)


def _is_browser(request: web.Request) -> bool:
    return "text/html" in request.headers.get("Accept", "")


def _problem(request: web.Request, status: int, title: str, text: str) -> web.Response:
    """A page for a person, and JSON for a program."""
    if _is_browser(request):
        return problem_page(status, title, text, is_live=status == 503)
    return error_reply(status, text)


def _in_thread(respond: Callable[[web.Request], web.Response]) -> Any:
    async def handler(request: web.Request) -> web.Response:
        try:
            response = await asyncio.to_thread(respond, request)
        except DatabaseDown:
            title = "The auditor is not working"
            response = _problem(request, 503, title, "The database is down.")
        response.headers.update(HEADERS)
        return response

    return handler
