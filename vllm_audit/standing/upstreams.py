# SPDX-License-Identifier: Apache-2.0
"""Decides whose standing an answer goes to: its provider's, or an upstream's.

The provider writes the upstream's name, so a cheat can invent names to spread its
evidence thin. Wherever a name is not believed, the answer is the provider's own.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from vllm_audit.config.routers import avoided_by
from vllm_audit.config.settings import Provider
from vllm_audit.standing.summary import Summary
from vllm_verify.wire.shapes import Json

MAX_UPSTREAMS = 32
_MOST_EXCUSED = 2


class StandingNames:
    def __init__(self, providers: Mapping[str, Provider]) -> None:
        self._undivided = {
            name for name, own in providers.items() if own.upstream or own.trusted
        }
        self._disbelieved: set[str] = set()
        self._given = defaultdict[str, set[str]](set)

    def update(self, summaries: Iterable[Summary]) -> None:
        routers = [each for each in summaries if each.upstreams]
        self._disbelieved = {each.name for each in routers if _is_mostly_bad(each)}
        for router in routers:
            self._given[router.name].update(each.name for each in router.upstreams)

    def of(self, provider: str, request: Json, upstream: str | None) -> str:
        if (
            upstream is None
            or upstream in avoided_by(request)
            or provider in self._undivided | self._disbelieved
        ):
            return provider
        name, given = f"{provider}/{upstream}", self._given[provider]
        if len(given) < MAX_UPSTREAMS:
            given.add(name)
        return name if name in given else provider


def _is_mostly_bad(router: Summary) -> bool:
    cleared = sum(each.state == "ok" for each in router.upstreams)
    stopped = sum(each.is_stopped for each in router.upstreams)
    return stopped > max(cleared, _MOST_EXCUSED)
