# SPDX-License-Identifier: Apache-2.0
"""What to watch and how: a TOML file, with the command line's options on top."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from yarl import URL

from vllm_verify.cli.exits import CommandError
from vllm_verify.client import check_url
from vllm_verify.evidence.ledger import MAX_SUSPECTS
from vllm_verify.evidence.lines import Precision
from vllm_verify.policies.built_in import load_policy
from vllm_verify.policies.chosen import as_choice, read_choice
from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import Draw

PROBE_BUDGET = 1000
DAILY_BUDGET = 5_000_000


def _base_address(text: str) -> str:
    url = URL(check_url(text))
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("it may not have a key or a query; use `api_key_env`")
    return str(url).rstrip("/")


def check_name(text: str) -> str:
    if (
        not 0 < len(text) <= 64
        or "/" in text
        or not text.strip(".")
        or not text.isprintable()
    ):
        raise ValueError("a name is 1 to 64 printable characters, with no slash")
    return text


Name = Annotated[str, AfterValidator(check_name)]


def _policy(choice: Any) -> Any:
    """A file is read now, and from then on travels as the policy itself."""
    if isinstance(choice, str):
        choice = as_choice(load_policy(choice))
    return None if choice is None else as_choice(read_choice(choice))


def secret(variable: str | None) -> str | None:
    if variable is None:
        return None
    value = os.environ.get(variable, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        raise CommandError(f"Set the environment variable {variable} to a key.")
    return value


class _Strict(BaseModel):
    # A key may have been written where its variable's name belongs.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Endpoint(_Strict):
    url: Annotated[str, AfterValidator(_base_address)]
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_]\w*$")

    @property
    def authorization(self) -> dict[str, str]:
        key = secret(self.api_key_env)
        return {"Authorization": f"Bearer {key}"} if key else {}


class Provider(Endpoint):
    draw: Draw | None = None
    profile: str | None = Field(default=None, pattern="^([0-9a-f]{64})?$")
    """Empty never pins. None pins where the provider's is a validator's."""
    models: dict[str, str] = {}
    """The provider's name for a model -> the validators' name."""
    logprobs: bool | None = None
    """None goes by the setting for all providers."""
    sampler: str | None = None
    """The operator's promise that it has this seeded draw of stock vLLM."""
    trusted: bool = False
    """Whether it is known to be honest. Its error then shows what is honest, and it is
    the control of a lineup."""
    precision: Precision | None = None
    """None goes by the setting for all providers."""
    fallback: str | None = None
    """The provider that gets its requests while it is past the bound."""
    block: bool = False
    """Whether they are refused then, if no fallback takes them."""
    policy: Annotated[Any, AfterValidator(_policy)] = None
    """None is the validator's or the reference's own."""
    upstream: str | None = Field(default=None, min_length=1)
    """The only one that a router may pass its requests to."""

    @property
    def avoids_frauds(self) -> bool:
        return self.block or self.fallback is not None

    @model_validator(mode="after")
    def _sampler_fixes_the_draw(self) -> Self:
        if self.sampler not in (None, *SAMPLERS):
            raise ValueError(f"`sampler` must be one of {', '.join(SAMPLERS)}")
        if self.sampler and self.draw not in (None, "vllm"):
            raise ValueError("`sampler` is for the draw `vllm`")
        if self.sampler:
            self.draw = Draw.VLLM
        return self


class ScorerSettings(Endpoint):
    model: str | None = None
    """The name in requests. None is the one that a reference lists, and any for a
    suspect."""
    reference_model: str | None = None
    """The reference's name for it, if that is another."""
    tokenizer: str | None = None
    daily_budget: int | None = Field(default=None, ge=1)
    """None is DAILY_BUDGET for a reference of `serve` or `work`, and else no limit."""
    timeout: float = Field(default=300, gt=0, le=1e6)

    @property
    def name(self) -> str:
        """What its tokens are counted under."""
        model = self.reference_model or self.model
        return f"{model} at {self.url}" if model else self.url


class ReferenceSettings(ScorerSettings):
    url: Annotated[str, AfterValidator(lambda text: text and _base_address(text))] = ""
    baseline: str | None = None
    """A file of a reference's answers, in place of its `url`."""
    policy: str = "production"

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if bool(self.url) == bool(self.baseline):
            raise ValueError("a reference has either a `url` or a `baseline`")
        return self

    @property
    def name(self) -> str:
        return Path(self.baseline).name if self.baseline else super().name


class Config(_Strict):
    providers: dict[Name, Provider] = {}
    validators: list[Endpoint] = []
    references: list[ReferenceSettings] = []
    suspects: dict[Name, ScorerSettings] = Field(default={}, max_length=MAX_SUSPECTS)
    """Servers of the models that a provider may run instead."""
    db: str = "sqlite:///vllm-audit.db"
    sample_rate: float = Field(default=0.1, ge=0, le=1)
    keep_honest_hours: float = Field(default=24, ge=0, le=1e6)
    keep_case: bool = True
    """Whether honest answers that add up to evidence are kept past those hours."""
    max_pending: int = Field(default=100_000, ge=1)
    max_pending_mib: float = Field(default=4096, gt=0, le=1e9)
    keep_verdicts: int = Field(default=1_000_000, ge=1, le=10**15)
    keep_evidence: int = Field(default=10_000, ge=1, le=10**15)
    keep_evidence_mib: float = Field(default=1024, gt=0, le=1e9)
    """These three are for each provider."""
    concurrency: int = Field(default=4, ge=0, le=256)
    webhook: Annotated[str, AfterValidator(check_url)] | None = None
    logprobs: bool = True
    precision: Precision = 16
    """The bits that were bought."""
    spot_checks: bool = True
    _path: Path | None = None

    @property
    def path(self) -> Path | None:
        """Of the file that it was read from."""
        return self._path

    def with_budgets(self) -> Self:
        """For a service, which would otherwise spend for as long as it runs."""
        own = self.model_copy(deep=True)
        for reference in own.references:
            if reference.url and not reference.daily_budget:
                reference.daily_budget = DAILY_BUDGET
        return own

    @property
    def can_judge(self) -> bool:
        return bool(self.validators or self.references)

    @property
    def asks_for_artifacts(self) -> bool:
        """Only the fork can check them. With no judge here, a worker may have it."""
        return bool(self.validators) or not self.references


def load_config(path: Path | None, options: dict[str, Any]) -> Config:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise CommandError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    try:
        own = Config.model_validate(fields).model_dump()
        named = {kind: own[kind] for kind in ("providers", "suspects")}
        for kind, settings in named.items():
            for name, given in options.get(kind, {}).items():
                settings[name] = settings.get(name, {}) | given
        config = Config.model_validate(own | options | named)
        config._path = path and path.absolute()
        return config
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CommandError(f"The setting `{place}` is wrong: {first['msg']}.") from None


def check_fallbacks(config: Config) -> None:
    for name, provider in config.providers.items():
        if provider.fallback not in (None, *config.providers.keys() - {name}):
            raise CommandError(
                f"The setting `providers.{name}.fallback` is wrong: it must be the "
                "name of another provider."
            )
