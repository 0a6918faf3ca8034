# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit baseline`: saves a reference's answers, to stand in for it."""

import argparse
import json
from datetime import UTC, datetime

from tqdm import tqdm

from vllm_audit.checking.references import chat_reference
from vllm_audit.config.settings import Config
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.cli.files import check_output, replacing
from vllm_verify.client import new_session
from vllm_verify.display.text import counted, printable
from vllm_verify.references.chat.baseline import (
    MAX_QUESTIONS,
    Baseline,
    Prompt,
    ask_for_baseline,
)
from vllm_verify.references.chat.greedy_answer import MAX_TOKENS
from vllm_verify.references.chat.requests import question_of
from vllm_verify.references.chat.selection import best_first
from vllm_verify.references.own_prompts import make_question
from vllm_verify.saved.records import Failure, Place, read_objects
from vllm_verify.saved.text import check_inputs
from vllm_verify.verdicts import BadRequest, CheckFailed, Draw
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.request import read_request
from vllm_verify.wire.shapes import Json

_TOKENS, _CANDIDATES_FOR_EACH = 24, 2


async def run(args: argparse.Namespace, config: Config) -> int:
    if len(config.references) != 1 or config.references[0].baseline:
        raise CommandError("A baseline is made from one --reference.")
    if args.count > MAX_QUESTIONS:
        raise CommandError(f"--count may be at most {MAX_QUESTIONS:,}.")
    check_inputs(inputs := [args.prompts] if args.prompts else [])
    path = check_output(args.output, inputs)
    prompts = _read(args.prompts) if args.prompts else _fresh(args.count)
    async with new_session() as http:
        settings = config.references[0]
        reference = chat_reference(http, settings, None)
        try:
            noise_nats = await reference.ready()
        except CheckFailed as failure:
            raise CommandError(f"{settings.url}: {failure.detail}") from None
        with tqdm(prompts, unit="prompt", disable=None, leave=False) as shown:
            questions, problem = await ask_for_baseline(reference, shown)
    if not questions:
        raise CommandError(f"It answered none of the prompts. {problem}")
    baseline = Baseline(
        object="baseline",
        format=1,
        model=reference.model or "",
        created_at=datetime.now(UTC).replace(microsecond=0),
        noise_nats=noise_nats,
        questions=best_first(questions, noise_nats)[: None if inputs else args.count],
    )
    with replacing(path) as file:
        file.write(baseline.model_dump_json().encode() + b"\n")
    print(
        printable(f"{path} has {counted(len(baseline.questions), 'answer')} of"),
        printable(f"{baseline.model}, whose logits vary by {noise_nats:.2f} nats."),
    )
    if problem:
        left_out = counted(len(prompts) - len(questions), "prompt")
        print(printable(f"It lacks {left_out}. {problem}"))
    return Exit.INCONCLUSIVE if problem else Exit.OK


def _fresh(count: int) -> list[Prompt]:
    questions = (make_question() for _ in range(_CANDIDATES_FOR_EACH * count))
    return list({hash_value(own): (own, _TOKENS) for own in questions}.values())


def _read(path: str) -> list[Prompt]:
    prompts: dict[str, Prompt] = {}
    for found in read_objects([path], _prompt_of):
        if isinstance(found, Failure):
            raise CommandError(f"{found.place}: {found.detail}")
        prompts[hash_value(found[0])] = found
        if len(prompts) > MAX_QUESTIONS:
            raise CommandError(f"{path} has more than {MAX_QUESTIONS:,} prompts.")
    return list(prompts.values())


def _prompt_of(place: Place, request: Json) -> Prompt:
    try:
        json.dumps(request, ensure_ascii=False).encode()
    except UnicodeError:
        raise BadRequest("It has half of a character, such as a cut emoji.") from None
    match request:
        case {"messages": [{"role": str()}, *_]}:
            limit = read_request(request, Draw.ANY).max_tokens or _TOKENS
            return question_of(request), min(limit, MAX_TOKENS)
    raise BadRequest("It must have `messages`, as a chat request does.")
