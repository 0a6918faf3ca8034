# SPDX-License-Identifier: Apache-2.0
"""A router passes each request to one of its upstreams, and names that in its reply.

The fields are OpenRouter's. An upstream's standing is named ROUTER/UPSTREAM.
"""

import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator

from vllm_audit.config.settings import check_name
from vllm_verify.wire.shapes import Json

# It has a letter, since ROUTER/1 stands for a dismissed ledger.
_UPSTREAM = re.compile(r"[0-9.]{0,8}[A-Za-z][\w .()-]{0,39}(?<! )", re.ASCII)


def split_standing(name: str) -> tuple[str, str]:
    """The provider, and the upstream or nothing."""
    provider, _, upstream = name.partition("/")
    return provider, upstream


def check_standing_name(text: str) -> str:
    provider, upstream = split_standing(text)
    check_name(provider if _UPSTREAM.fullmatch(upstream) else text)
    return text


StandingName = Annotated[str, AfterValidator(check_standing_name)]


def upstream_named_in(reply: Any) -> str | None:
    """Of a whole response, or of one event of a stream."""
    match reply:
        case {"provider": str(name)}:
            return name if _UPSTREAM.fullmatch(name) else None
        case {"openrouter_metadata": {"endpoints": {"available": [*tried]}}}:
            chosen = (e for e in tried if isinstance(e, dict) and e.get("selected"))
            return upstream_named_in(next(chosen, None))
        case {"response": dict(response)}:
            return upstream_named_in(response)
    return None


def avoided_by(request: Json) -> list[Any]:
    match request:
        case {"provider": {"ignore": [*names]}}:
            return names
    return []


def routed(request: Json, only: str | None, avoiding: Collection[str] = ()) -> Json:
    """The app's other wishes stay, such as that no upstream may keep its prompts."""
    own = request.get("provider")
    wishes = dict(own) if isinstance(own, dict) else {}
    if only:
        wishes |= {"only": [only], "allow_fallbacks": False}
        wishes.pop("order", None)
    if avoiding:
        wishes["ignore"] = [*avoided_by(request), *avoiding]
    return request | {"provider": wishes}
