# SPDX-License-Identifier: Apache-2.0
"""The servers that score answers, from their settings: references and suspects."""

from collections.abc import Sequence
from contextlib import suppress

import aiohttp

from vllm_audit.checking.budgets import PacedBudget, StoredBudget
from vllm_audit.config.settings import Config, ReferenceSettings, ScorerSettings
from vllm_audit.store.database import Database
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import Client, check_url
from vllm_verify.judging.judge import Judge
from vllm_verify.judging.self_checking import SelfCheckingJudge
from vllm_verify.optional import needing_extra
from vllm_verify.policies.built_in import PRODUCTION, load_policy
from vllm_verify.policies.policy import Policy
from vllm_verify.references.any_server import AnyServer
from vllm_verify.references.chat.baseline import Baseline, BaselineReference
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.served import ServedReference, canary
from vllm_verify.references.served.budget import Budget
from vllm_verify.references.served.connection import Connection
from vllm_verify.references.served.listing import ModelNames
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.references.served.remote_tokenizer import SAMPLE
from vllm_verify.references.suspect_models import (
    OTHER_TOKENIZER,
    SuspectModel,
    problem_of,
)
from vllm_verify.verdicts import CheckFailed

# In nats. A reference may differ from itself by what the policy grants, within these.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.02, 0.3


def judge_of(
    http: aiohttp.ClientSession,
    settings: ReferenceSettings,
    db: Database | None,
    suspects: Sequence[SuspectModel],
) -> Judge:
    policy = read_policy(settings.policy)
    if settings.baseline:
        saved = BaselineReference(Baseline.load(settings.baseline), _names(settings))
        return Judge(saved, policy, suspects)
    scoring = served_reference(http, settings, policy, db)
    server = AnyServer(scoring, chat_reference(http, settings, db))
    return SelfCheckingJudge(server, policy, suspects)


def read_policy(name: str) -> Policy:
    try:
        return load_policy(name)
    except ValueError as error:
        raise CommandError(str(error)) from None


def chat_reference(
    http: aiohttp.ClientSession, settings: ScorerSettings, db: Database | None
) -> ChatReference:
    return ChatReference(_connection(http, settings, db), _names(settings))


def _names(settings: ScorerSettings) -> ModelNames:
    return ModelNames(settings.model, settings.reference_model)


def _connection(
    http: aiohttp.ClientSession, settings: ScorerSettings, db: Database | None
) -> Connection:
    client = Client(http, settings.url, settings.authorization, settings.timeout)
    if db is None:
        return Connection(client, Budget(settings.daily_budget))
    # A suspect scores whatever the reference has scored.
    kind = PacedBudget if isinstance(settings, ReferenceSettings) else StoredBudget
    return Connection(client, kind(db, settings.name, settings.daily_budget))


def served_reference(
    http: aiohttp.ClientSession,
    settings: ScorerSettings,
    policy: Policy,
    db: Database | None,
) -> ServedReference:
    return ServedReference(
        _connection(http, settings, db),
        model=settings.model,
        own_name=settings.reference_model,
        tokenizer=_tokenizer(http, settings),
        tolerance=tolerance_of(policy),
    )


def _tokenizer(
    http: aiohttp.ClientSession, settings: ScorerSettings
) -> LocalTokenizer | Connection | None:
    if not (name := settings.tokenizer):
        return None
    try:
        if name.startswith(("http://", "https://")):  # It gets no key.
            return Connection(Client(http, check_url(name), {}, settings.timeout))
        with needing_extra("tokenizer", "--tokenizer", CommandError):
            return LocalTokenizer(name)
    except ValueError as error:
        raise CommandError(str(error)) from None


def tolerance_of(policy: Policy) -> float:
    return min(max(policy.noise.nats, _LEAST_TOLERANCE), _MOST_TOLERANCE)


def served_suspects(
    http: aiohttp.ClientSession, config: Config, db: Database | None
) -> list[SuspectModel]:
    suspects = []
    for name, settings in config.suspects.items():
        # Its server knows it by a name of its own, and not by that in requests.
        own = settings.model_copy(update={"model": None})
        reference = served_reference(http, own, PRODUCTION, db)
        suspects.append(SuspectModel(name, reference, settings.model))
    return suspects


async def problem_with(
    suspect: SuspectModel, references: Sequence[ServedReference]
) -> str | None:
    """Before any answer has come. Each answer's own tokens are tried again."""
    assert isinstance(suspect.reference, ServedReference)
    try:
        own = await _split_by(suspect.reference)
    except CheckFailed as failure:
        return problem_of(failure)
    for reference in references:
        with suppress(CheckFailed):  # That is the reference's own problem.
            theirs = await _split_by(reference)
            if suspect.applies_to(reference.model) and theirs != own:
                return OTHER_TOKENIZER
    return None


async def _split_by(reference: ServedReference) -> list[int]:
    return await (await reference.ready()).prompts.encode(SAMPLE + canary.TEXT)
