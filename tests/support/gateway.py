# SPDX-License-Identifier: Apache-2.0
"""The real LiteLLM proxy, in front of a server."""

import json
import secrets
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tests.support.servers import API_KEY, Server, running

_VERSION = "1.108.22"
# It pins other versions of our dependencies, so it has an environment of its own.
_HOME = Path(__file__).parents[2] / "build" / f"litellm-{_VERSION}"
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
}


def _install() -> Path:
    finished = _HOME / "installed"
    if not finished.exists():
        venv.create(_HOME, clear=True, symlinks=True)
        pip = sys.executable, "-m", "pip", "--python", _HOME / "bin/python"
        package = f"litellm[proxy]=={_VERSION}"
        subprocess.run([*pip, "install", "-q", "--no-compile", package], check=True)
        finished.touch()
    return _HOME / "bin/litellm"


@contextmanager
def litellm_proxy(provider: str, server: Server) -> Iterator[Server]:
    """LiteLLM changes other things for each kind of `provider`."""
    target = {
        "model": f"{provider}/{server.model}",
        "api_base": f"{server.url}/v1",
        "api_key": API_KEY,
    }
    models = [{"model_name": server.model, "litellm_params": target}]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"model_list": models}, config)
        config.flush()
        command = str(_install()), "--config", config.name, "--telemetry", "False"
        key = f"sk-{secrets.token_hex(32)}"
        env = {**_OFFLINE, "LITELLM_MASTER_KEY": key}
        with running(command, env, "/health/liveliness") as proxy:
            yield replace(proxy, key=key)
