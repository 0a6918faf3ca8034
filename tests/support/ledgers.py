# SPDX-License-Identifier: Apache-2.0
"""Fills an auditor's database with no model, and serves the page of it."""

import hashlib
import itertools
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from aiohttp import web

from tests.support.stand_ins import ENOUGH, fit_of, serving
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import Config
from vllm_audit.standing.provider import Standing
from vllm_audit.store import schema
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.queue import Lease, Queue
from vllm_audit.store.search_index import index_new_answers
from vllm_audit.store.verdicts import locked_standing
from vllm_audit.web.access import guard
from vllm_audit.web.actions import Actions
from vllm_audit.web.pages import Pages
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.routes import Route

Json = dict[str, Any]
VALIDATOR = "http://gpu-1:8000"
MODELS = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-32B"
_TOKENS = ["The", " moon", " pulls", " the", " sea", "."]


def scored(evidence: float = -4, verdict: str = "honest", **fields: Any) -> Json:
    """A result with this much log10 evidence."""
    gaps = [0, 0, max(evidence, 0) / 10, 0, 0.02, 0]
    positions = {"text": _TOKENS, "draw_gap": gaps}
    distance = {"log10_evidence": evidence, "counts": True, "positions": positions}
    distance["fit"] = fit_of(evidence, len(_TOKENS))
    return {"verdict": verdict, "text_checked": True, "distance": distance, **fields}


SWAPPED = scored(9, "fraud", reason="distance_exceeded", fault="executor")
UNDECIDED = {"verdict": "inconclusive", "reason": "prompt_differs", "fault": "unknown"}


def chat_response(*texts: str, **fields: Any) -> Json:
    choices = [{"index": i, "message": {"content": t}} for i, t in enumerate(texts)]
    return {"choices": choices, **fields}


@dataclass
class Site:
    config: Config
    db: Database
    url: str
    _count: Iterator[int] = field(default_factory=itertools.count)

    def add(
        self,
        provider: str,
        result: Json | None,
        prompt: str = "Why are there tides?",
        response: Any = None,
        request: Json | None = None,
        at: float | None = None,
        model: str = MODELS[0],
    ) -> str:
        """An answer, by way of the queue. With no result it waits. Returns its id."""
        answer_id = hashlib.md5(b"%d" % next(self._count)).hexdigest()
        request = request or {"messages": [{"role": "user", "content": prompt}]}
        response = response or chat_response("".join(_TOKENS))
        route = Route.of(request, response)
        request = {"model": model, "inference_id": answer_id[::-1]} | request
        sample = AuditedAnswer(provider, route, request, response, "contract", time=at)
        (queue := Queue(self.db)).put(answer_id, sample)
        if result:
            verdict = ValidationResponse.model_validate(result)
            queue.conclude(Lease(answer_id, 0, sample), verdict, ValidatorId(VALIDATOR))
        index_new_answers(self.db)
        return answer_id

    def clear(self, provider: str, **fields: Any) -> None:
        """The fewest answers that earn `ok`."""
        for _ in range(ENOUGH):
            self.add(provider, scored(), **fields)

    @contextmanager
    def changing(self, provider: str) -> Iterator[Standing]:
        with self.db.writing() as tx:
            yield (standing := locked_standing(self.db, tx, provider))
            own = schema.providers.update().filter_by(name=provider)
            tx.execute(own.values(standing=standing.model_dump_json()))

    def fill(self, providers: int, verdicts: int, texts: int) -> None:
        """In bulk. Answer `n` is `n` seconds old, and its id is `id_of(n)`. One in
        1,009 is `fraud`, and the latest `texts` have words, with `order-n`."""
        names = [f"provider-{number}" for number in range(providers)]
        before = time.time() - verdicts - 1
        honest = ValidationResponse.model_validate(scored())
        for name, model in itertools.product(names, MODELS):
            self.add(name, scored(), model=model, at=before)
            with self.changing(name) as standing:
                for _ in range(ENOUGH):
                    standing.ledger.add(honest, model=model, given_at=before)
        each = verdicts // providers
        sizes = {
            "providers": providers,
            "verdicts": verdicts,
            "texts": texts,
            "each": each,
        }
        values = {"now": time.time(), "first": MODELS[0], "second": MODELS[1]}
        with self.db.writing() as tx:
            for index in schema.answers.indexes:
                index.drop(tx)
            for statement in _FILLING:
                text = statement.format(**sizes)
                tx.execute(sa.text(text), values)
            for index in schema.answers.indexes:
                index.create(tx)
            counts = f'"honest":{len(MODELS)},', f'"honest":{len(MODELS) + each},'
            standing = sa.func.replace(schema.providers.c.standing, *counts)
            tx.execute(schema.providers.update().values(standing=standing))
            tx.execute(schema.counters.update().values(value=10 * each))
            if not self.db.is_sqlite:  # As its own autovacuum would.
                tx.exec_driver_sql("ANALYZE")


def id_of(number: int) -> str:
    return f"{10**9 + number}" + "f" * 22


_COUNT = (
    "WITH RECURSIVE count(n) AS (SELECT {most} UNION ALL "
    "SELECT n - 1 FROM count WHERE n > 1)"
)
_ID = f"CAST(1000000000 + n AS TEXT) || '{'f' * 22}'"
_FILLING = (
    f"""INSERT INTO answers
    (id, provider, created_at, number, verdict, log10_total, model_name)
    {_COUNT.format(most="{verdicts}")}
    SELECT {_ID}, 'provider-' || CAST(n % {{providers}} AS TEXT), :now - n,
        2 + {{each}} - (n - 1) / {{providers}},
        CASE WHEN n % 1009 = 0 THEN 'fraud' ELSE 'honest' END, -1,
        CASE WHEN n % 7 = 0 THEN :second ELSE :first END
    FROM count""",
    f"""INSERT INTO contents (id, sample) {_COUNT.format(most="{texts}")}
    SELECT {_ID}, (SELECT sample FROM contents ORDER BY id LIMIT 1) FROM count""",
    f"""INSERT INTO search (id, created_at, preview, words)
    {_COUNT.format(most="{texts}")}
    SELECT {_ID}, :now - n, 'Where is my order?',
        '{" ".join(f"word{n}" for n in range(140))} order-' || CAST(n AS TEXT) || '.'
    FROM count""",
)


@contextmanager
def site(db_url: str, **settings: Any) -> Iterator[Site]:
    """With no worker, so that nothing changes by itself."""
    config = Config.model_validate({"db": db_url, **settings})
    with closing(Database(db_url)) as db:
        app = web.Application(middlewares=[guard(None)])
        app.add_routes([*Pages(config, db).routes(), *Actions(config, db).routes()])
        with serving(app) as url:
            yield Site(config, db, url)
