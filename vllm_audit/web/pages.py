# SPDX-License-Identifier: Apache-2.0
"""The routes that read the ledger. Each does its work in a thread."""

import asyncio
import json
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from vllm_audit.config import Config
from vllm_audit.gateway.forwarding import error_reply
from vllm_audit.store import standings
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.schema import REFUSED
from vllm_audit.store.spending import spent
from vllm_audit.troubles import explain
from vllm_audit.web import wording
from vllm_audit.web.chart import Chart
from vllm_audit.web.metrics import Metrics
from vllm_audit.web.reference_metrics import ReferenceMetrics
from vllm_verify.rendering.html import templates_in
from vllm_verify.rendering.shading import by_scores

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; "
    "img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_GRAVEST_FIRST = "fraud", "unverifiable", "suspect", "unchecked", "ok"
_VERDICTS = "fraud", "inconclusive", REFUSED, "honest"
_RECENT, _PAGE = 3, 100


class Pages:
    def __init__(self, config: Config, db: Database) -> None:
        self._config, self._db = config, db
        self._templates = templates_in(Path(__file__).parent / "templates")
        self._templates.filters["when"] = _when
        self._templates.globals.update(wording=wording, explain=explain)

    def routes(self) -> list[web.RouteDef]:
        answer = "/answers/{id:[0-9a-f]+}"
        return [
            web.get(path, _in_thread(page))
            for path, page in {
                "/": self._overview,
                "/answers": self._answers,
                answer: self._answer,
                f"{answer}.json": self._download,
                "/api/providers": self._providers,
                "/metrics": self._metrics,
            }.items()
        ]

    def _read(self) -> standings.Overview:
        return standings.overview(self._db, self._config.providers)

    def _providers(self, _: web.Request) -> web.Response:
        summaries, validators = self._read()
        return web.json_response(
            {
                "providers": [summary.as_json() for summary in summaries],
                "validators": validators,
                "references": spent(self._db, self._config.references),
            }
        )

    def _metrics(self, _: web.Request) -> web.Response:
        text = Metrics(self._read()).text()
        text += ReferenceMetrics(spent(self._db, self._config.references)).text()
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _overview(self, _: web.Request) -> web.Response:
        (summaries, validators), cards = self._read(), []
        for summary in summaries:
            history = standings.history(self._db, summary, self._config.keep_verdicts)
            recent = [
                row
                for verdict in _VERDICTS
                for row in standings.latest(self._db, summary.name, verdict, _RECENT)
            ]
            chart = Chart.of(history, summary.standing.ledger.threshold)
            cards.append((summary, history, chart, recent))
        cards.sort(key=lambda card: _GRAVEST_FIRST.index(card[0].state))
        return self._page(
            "overview.html", cards=cards, validators=validators, config=self._config
        )

    def _answers(self, request: web.Request) -> web.Response:
        name, verdict = request.query.get("provider", ""), request.query.get("verdict")
        before = request.query.get("before", "9" * 18)
        is_count = before.isascii() and before.isdigit() and len(before) <= 18
        if verdict not in _VERDICTS or not is_count or not name.isprintable():
            return error_reply(
                400, "Give a `provider`, a `verdict`, and maybe `before`."
            )
        rows = standings.latest(self._db, name, verdict, _PAGE, int(before))
        has_more = len(rows) == _PAGE
        return self._page(
            "answers.html", name=name, verdict=verdict, rows=rows, has_more=has_more
        )

    def _answer(self, request: web.Request) -> web.Response:
        if (kept := standings.find_answer(self._db, request.match_info["id"])) is None:
            return error_reply(404, "No answer has this id.")
        results = kept.result and (kept.result.choices or [kept.result])
        shaded = [
            by_scores(dict(result.distance.positions))
            for result in results or ()
            if result.distance and result.distance.positions
        ]
        return self._page(
            "answer.html", **kept._asdict(), shaded=shaded, config=self._config
        )

    def _download(self, request: web.Request) -> web.Response:
        kept = standings.find_answer(self._db, request.match_info["id"])
        if kept is None or kept.sample is None:
            return error_reply(404, "No answer with this id is kept.")
        record = kept.sample.body() | {"executor": kept.sample.provider}
        saving = {"Content-Disposition": f'attachment; filename="{kept.row.id}.json"'}
        return web.json_response(text=json.dumps(record) + "\n", headers=saving)

    def _page(self, name: str, /, **values: Any) -> web.Response:
        html = self._templates.get_template(name).render(values)
        return web.Response(text=html, content_type="text/html")


def _in_thread(page: Callable[[web.Request], web.Response]) -> Any:
    async def handler(request: web.Request) -> web.Response:
        try:
            response = await asyncio.to_thread(page, request)
        except DatabaseDown:
            response = error_reply(503, "The database is down.")
        response.headers.update(_HEADERS)
        return response

    return handler


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
