# SPDX-License-Identifier: Apache-2.0
import uuid
from contextlib import ExitStack

import psycopg
import pytest

from tests.support.auditor import EVERY_ANSWER, Auditor
from tests.support.postgres import Postgres
from tests.support.stand_ins import serving, standing_in


@pytest.fixture
def stand_in():
    with standing_in() as started:
        yield started


@pytest.fixture
def watch(stand_in, tmp_path):
    """Starts a gateway that checks every answer of the stand-in, named acme. It sends
    no spot checks, since these tests count what the stand-in is sent."""
    with ExitStack() as stack:

        def start(*args, **options):
            own = "--provider", f"acme={stand_in.url}/v1", "--validator", stand_in.url
            own += EVERY_ANSWER
            auditor = Auditor(tmp_path, "serve", *own, *args, **options)
            return stack.enter_context(auditor)

        yield start


@pytest.fixture
def gateway(tmp_path):
    """Starts one at its default options, before toy providers."""
    with ExitStack() as stack:

        def start(toys, *options, settings=""):
            url = stack.enter_context(serving(toys.app()))
            (tmp_path / "audit.toml").write_text(
                "".join(
                    f'[providers.{name}]\nurl = "{url}/{name}/v1"\n{settings}\n'
                    for name in toys.engines
                )
            )
            own = "--config", "audit.toml", "--validator", url, *options
            return stack.enter_context(Auditor(tmp_path, "serve", *own))

        yield start


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as started:
        yield started


@pytest.fixture(params=["sqlite", "postgresql"])
def db_url(request, tmp_path):
    """Of an empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/vllm-audit.db"
    url, name = request.getfixturevalue("postgres").url, f"db{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url.rpartition('/')[0]}/{name}"
