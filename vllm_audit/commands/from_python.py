# SPDX-License-Identifier: Apache-2.0
"""`vllm_audit.probe`, for scripts and notebooks."""

import os
from collections.abc import Mapping
from typing import Any

from anyio.from_thread import start_blocking_portal

from vllm_audit.commands.arguments import REFERENCE_KEY_VARIABLE
from vllm_audit.commands.probe_run import probe_providers
from vllm_audit.config.settings import PROBE_BUDGET, load_config
from vllm_audit.probing.results import ProbeResult
from vllm_verify.cli.exits import CommandError
from vllm_verify.saved.text import Unreadable

Server = str | Mapping[str, Any]
"""Its base URL, or its settings as a config has them."""


def probe(
    providers: Mapping[str, Server],
    *,
    reference: Server | None = None,
    baseline: str | os.PathLike[str] | None = None,
    model: str | None = None,
    budget: int = PROBE_BUDGET,
    **settings: Any,
) -> ProbeResult:
    """Compare providers with a reference, a baseline, or each other.

    `budget` is the most output tokens to buy from each. `settings` are those of a
    config, such as `precision=8`. Nothing is stored unless they name a `db`.
    A wrong argument, or a reference that cannot serve, raises ValueError.
    """
    options = settings | {"providers": {n: _settings(p) for n, p in providers.items()}}
    if reference or baseline:
        key = REFERENCE_KEY_VARIABLE if os.environ.get(REFERENCE_KEY_VARIABLE) else None
        path = baseline and str(baseline)
        own = {"model": model, "api_key_env": key, "baseline": path}
        options["references"] = [own | _settings(reference or "")]
    try:
        config = load_config(None, options)
        # In a thread, since a notebook's own loop is running in this one.
        with start_blocking_portal() as portal:
            return portal.call(
                probe_providers, config, [*providers], model, budget, "db" in settings
            )
    except (CommandError, Unreadable) as error:
        raise ValueError(str(error)) from None


def _settings(server: Server) -> dict[str, Any]:
    return {"url": server} if isinstance(server, str) else dict(server)
