# SPDX-License-Identifier: Apache-2.0
"""The real LiteLLM proxy, in front of a server."""

import json
import secrets
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tests.support.servers import API_KEY, Server, running

_VERSION = "1.108.22"
_ROOT = Path(__file__).parents[2]
# It pins other versions of our dependencies, so it has an environment of its own.
_HOME = _ROOT / "build" / f"litellm-{_VERSION}"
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
def litellm_proxy(
    provider: str,
    server: Server,
    settings: Mapping[str, Any] = {},
    env: Mapping[str, str] = {},
) -> Iterator[Server]:
    """LiteLLM changes other things for each kind of `provider`. Our callback lies
    beside its config."""
    target = {
        "model": f"{provider}/{server.model}",
        "api_base": f"{server.url}/v1",
        "api_key": API_KEY,
    }
    models = [{"model_name": server.model, "litellm_params": target}]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps({"model_list": models, **settings}))
        shutil.copy(_ROOT / "examples/litellm_callback.py", folder)
        command = str(_install()), "--config", str(config), "--telemetry", "False"
        key = f"sk-{secrets.token_hex(32)}"
        own = {**_OFFLINE, "LITELLM_MASTER_KEY": key, **env}
        with running(command, own, "/health/liveliness") as proxy:
            yield replace(proxy, key=key)
