# SPDX-License-Identifier: Apache-2.0
from contextlib import ExitStack

import pytest

from tests.support.auditor import Auditor
from tests.support.stand_ins import standing_in


@pytest.fixture
def stand_in():
    with standing_in() as started:
        yield started


@pytest.fixture
def watch(stand_in, tmp_path):
    """Starts a gateway that checks every answer of the stand-in, named acme."""
    with ExitStack() as stack:

        def start(*args, **options):
            own = "--provider", f"acme={stand_in.url}/v1", "--validator", stand_in.url
            auditor = Auditor(
                tmp_path, "serve", *own, "--sample-rate", "1", *args, **options
            )
            return stack.enter_context(auditor)

        yield start
