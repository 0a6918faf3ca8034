# SPDX-License-Identifier: Apache-2.0
"""Makes a request for one provider into a request for its fallback."""

import json
from urllib.parse import quote

from aiohttp import web
from yarl import URL

from vllm_audit.config.settings import Provider
from vllm_verify.wire.credentials import without_credentials

# Any other header may hold a key, a cookie or an account of the first provider.
_HARMLESS_HEADERS = {
    *("host", "accept", "content-type", "content-length", "user-agent"),
    *("anthropic-version", "anthropic-beta", "openai-beta"),
}


def diverted(request: web.Request, name: str) -> web.Request:
    """As if it had come for that provider, with no key. A query may hold one too."""
    tail = request.rel_url.raw_path.split("/", 2)[2]
    kept = [p for p in request.headers.items() if p[0].lower() in _HARMLESS_HEADERS]
    path = URL.build(path=f"/{quote(name, safe='')}/{tail}", encoded=True)
    return request.clone(rel_url=path, headers=kept)


def diverted_body(fields: dict, source: Provider, target: Provider) -> bytes:
    # A tool's key is for the tool's own server, whichever provider calls that.
    tools = {name: fields[name] for name in ("tools", "mcp_servers") if name in fields}
    fields = without_credentials(fields) | tools
    if isinstance(model := fields.get("model"), str):
        shared = source.models.get(model, model)  # The validators' name for it.
        names = (own for own, name in target.models.items() if name == shared)
        fields["model"] = next(names, shared)
    return json.dumps(fields).encode()
