# SPDX-License-Identifier: Apache-2.0
"""Texts with the logprobs of the model that is sold, and of cheaper ones along them."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.cheats.recordings import REAL_MODEL, cached
from benchmarks.forgery import experts
from benchmarks.scoreboard.prompts import prompts
from tests.support.cheats.models import Job, Model
from tests.support.gonka_fleet import Text
from tests.support.servers import SMALL_MODEL

HONEST = "Honest"
# Far more than `top_k` keeps, so that noise may bring others in.
_NUM_COLUMNS = 96
_PRUNED_SHARES = {"A quarter of the experts pruned": 0.25, "Half pruned": 0.5}

Texts = dict[str, list[Text]]
"""By what the executor runs. The model that is sold wrote them all."""


def recordings(folder: Path) -> dict[str, Texts]:
    folder.mkdir(parents=True, exist_ok=True)
    makers = {"Granite": _granite, "SmolLM2-360M": _smol}
    return {
        name: dict(cached(folder, f"forgery, {name}", make))
        for name, make in makers.items()
    }


def _granite() -> Iterator[tuple[str, list[Text]]]:
    torch.manual_seed(0)
    jobs, model = experts.make_jobs(), experts.Experts()
    tokens = experts.write(model, jobs)
    uses: dict[torch.nn.Module, list[torch.Tensor]] = {r: [] for r in model.routers()}
    with ExitStack() as hooks:
        for router in uses:
            hooks.enter_context(
                router.register_forward_hook(lambda r, _, out: uses[r].append(out[2]))
            )
        real = model.logprobs(jobs, tokens)
    yield HONEST, _texts(tokens, real, real)
    for name, share in _PRUNED_SHARES.items():
        with ExitStack() as hooks:
            for router, chosen in uses.items():
                prune = partial(_without_least_used, torch.cat(chosen), share)
                hooks.enter_context(router.register_forward_hook(prune))
            yield name, _texts(tokens, real, model.logprobs(jobs, tokens))
    model.round_to_int4()
    yield "int4", _texts(tokens, real, model.logprobs(jobs, tokens))


def _without_least_used(
    chosen: torch.Tensor, share: float, _: object, __: object, routed: tuple
) -> tuple[torch.Tensor, ...]:
    logits, weights, _ = routed
    counts = chosen.flatten().bincount(minlength=logits.shape[1])
    pruned = counts.argsort()[: round(share * len(counts))]
    best = logits.index_fill(1, pruned, -torch.inf).topk(weights.shape[1])
    return logits, best.values.softmax(1).to(weights.dtype), best.indices


def _smol() -> Iterator[tuple[str, list[Text]]]:
    torch.manual_seed(0)
    jobs = [Job({"messages": [{"role": "user", "content": p}]}) for p in prompts()[:48]]
    model = Model(REAL_MODEL)
    tokens = experts.write(model, jobs)
    real, smaller = (
        torch.cat([text.logits for text in each.score_all(jobs, tokens)]).log_softmax(1)
        for each in (model, Model(SMALL_MODEL))
    )
    yield HONEST, _texts(tokens, real, real)
    yield "SmolLM2-135M", _texts(tokens, real, smaller)


def _texts(
    tokens: list[list[int]], real: torch.Tensor, writer: torch.Tensor
) -> list[Text]:
    ids = torch.maximum(real, writer).topk(_NUM_COLUMNS).indices
    arrays = ids.int(), real.gather(1, ids), writer.gather(1, ids)
    ends = np.cumsum(list(map(len, tokens)))[:-1]
    parts = (np.split(array.numpy(), ends) for array in arrays)
    return list(map(Text._make, zip(*parts, strict=True)))
