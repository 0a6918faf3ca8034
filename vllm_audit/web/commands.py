# SPDX-License-Identifier: Apache-2.0
"""The commands that a page prints. They have this gateway's settings, and no key."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from yarl import URL

from vllm_audit.bundle.selection import saved_record
from vllm_audit.config.routers import split_standing
from vllm_audit.config.settings import Config, ReferenceSettings
from vllm_audit.standing.summary import Summary
from vllm_audit.store.standings import StoredAnswer
from vllm_verify.policies.stated import needs_trust

_OF_A_REFERENCE = {
    "url": "--reference",
    "baseline": "--baseline",
    "api_key_env": "--reference-key-env",
    "model": "--model",
    "reference_model": "--reference-model",
    "tokenizer": "--tokenizer",
}


def to_check(config: Config, stored: StoredAnswer) -> str:
    """For the download of one answer, by the server that judged it."""
    row, sample, _ = stored
    assert sample
    words = ["vllm-audit", "check", f"{row.id}.json"]
    own = (v for v in config.validators if v.url.startswith(row.validator or ""))
    validator, key = next(own, None), ""
    if config.references and not validator and sample.draw != "contract":
        words += _reference_options(config, sample.model or row.model_name)
    elif address := validator.url if validator else row.validator:
        words += "--url", address
        if validator and validator.api_key_env not in (None, "VLLM_API_KEY"):
            key = f' --api-key "${validator.api_key_env}"'
    words += _precision(config, sample.provider)
    if needs_trust(saved_record(stored).get("policy")):
        words.append("--trust-policy")
    return shlex.join(words) + key


def to_probe(config: Config, summary: Summary) -> str | None:
    """Into this gateway's database. None where the page does not know how."""
    name = split_standing(summary.name)[0]
    provider = config.providers.get(name)
    model = next(iter(summary.standing.models), "")
    if provider is None or not config.can_judge:
        return None
    words = ["vllm-audit", "probe", "--provider", f"{name}={provider.url}"]
    if config.path:
        words += "--config", str(config.path)
    elif provider.api_key_env:
        words += "--provider-key-env", f"{name}={provider.api_key_env}"
    shared = provider.models.get(model, model)
    if config.references:
        words += _reference_options(config, shared)
        reference = _reference_for(config, shared)
        words += ["--policy", reference.policy] * (reference.policy != "production")
    for validator in config.validators if not config.path else ():
        words += "--validator", validator.url
    if not config.references and model:
        words += "--model", shared
    elif model and model not in provider.models:  # --model would rename the reference.
        words += "--provider-model", f"{name}={model}"
    if (file := config.db.removeprefix("sqlite:///")) != config.db:
        words += "--db", f"sqlite:///{Path(file).absolute()}"
    elif not config.path:  # libpq takes a password from $PGPASSWORD.
        words += "--db", str(URL(config.db).with_password(None).with_query(None))
    return shlex.join([*words, *_precision(config, name)])


def _precision(config: Config, name: str) -> list[str]:
    provider = config.providers.get(split_standing(name)[0])
    bits = (provider and provider.precision) or config.precision
    return ["--precision", "8"] if bits == 8 else []


def _reference_for(config: Config, model: str | None) -> ReferenceSettings:
    return min(config.references, key=lambda r: (r.model != model, r.model is not None))


def _reference_options(config: Config, model: str | None) -> Iterator[str]:
    reference = _reference_for(config, model)
    for name, option in _OF_A_REFERENCE.items():
        if value := getattr(reference, name):
            yield from (option, value)
    for name, suspect in config.suspects.items():
        yield from ("--suspect", f"{name}={suspect.url}")
    keys = (suspect.api_key_env for suspect in config.suspects.values())
    if key := next(filter(None, keys), None):
        yield from ("--suspect-key-env", key)
