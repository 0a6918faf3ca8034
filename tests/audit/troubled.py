# SPDX-License-Identifier: Apache-2.0
"""A stand-in whose validator can be made to fail, and a database of either kind."""

import json
import subprocess
import time
from contextlib import closing, contextmanager

import sqlalchemy as sa
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.auditor import COMMAND
from tests.support.stand_ins import PROFILE, StandIn, serving
from vllm_audit.store.database import Database

CLEAN = {"evidence": -30}


class Troubled(StandIn):
    def __init__(self):
        super().__init__()
        self.profile, self.asked_at = PROFILE, []
        self.fails = lambda body: None
        """Returns the reply to give in place of a verdict, if any."""

    async def _profile(self, _):
        return web.json_response({"sha256": self.profile})

    async def _validate(self, http):
        self.asked_at.append(time.monotonic())
        reply = self.fails(await http.json())
        return await super()._validate(http) if reply is None else reply


@contextmanager
def troubled():
    stand_in = Troubled()
    with serving(stand_in.app()) as stand_in.url:
        yield stand_in


def error(status, message="No", **headers):
    body = {"error": {"message": message}}
    return web.json_response(body, status=status, headers=headers)


def excuse(reason):
    result = {"verdict": "inconclusive", "reason": reason, "fault": "validator"}
    return web.json_response(result | {"object": "validation"})


def prompt_of(body):
    return body["request"]["messages"][0]["content"]


def record(prompt, **more):
    request = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    request["temperature"] = 0
    response = {"choices": [{"message": {"content": prompt}}]}
    return json.dumps({"request": request, "response": response} | more) + "\n"


def command(folder, *args):
    return subprocess.run(
        [*COMMAND, *args], cwd=folder, capture_output=True, text=True, timeout=200
    )


def rows(url, query):
    with closing(Database(url)) as db, db.reading() as tx:
        return [tuple(row) for row in tx.execute(sa.text(query))]


def validators_of(auditor):
    listed = auditor.get("/api/providers").json()["validators"]
    return {validator["address"]: validator for validator in listed}


def metrics_of(auditor):
    return {
        (sample.name.removeprefix("vllm_audit_"), *sorted(sample.labels.values())): (
            sample.value
        )
        for family in text_string_to_metric_families(auditor.get("/metrics").text)
        for sample in family.samples
    }
