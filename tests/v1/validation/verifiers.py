# SPDX-License-Identifier: Apache-2.0
"""A fixture that runs a test on Python's Stage 1, and again on Go's."""

import json

import pytest

from tests.v1.validation.go_command import go_verify
from vllm.validation.replay import validate_offline
from vllm_verify.wire.document import decode_document


def python_verify(body):
    return validate_offline(decode_document(body)).model_dump(mode="json")


@pytest.fixture(params=[python_verify, go_verify])
def verify(request):
    return lambda body: request.param(
        body if isinstance(body, bytes) else json.dumps(body).encode()
    )
