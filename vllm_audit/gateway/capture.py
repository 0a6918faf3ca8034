# SPDX-License-Identifier: Apache-2.0
"""Makes a sample of an answer, to be judged on what that answer shows."""

from vllm_audit.answers.audited import MESSAGES, AuditedAnswer
from vllm_audit.config.settings import DrawName
from vllm_audit.gateway.added_fields import AddedField, has_seed, shows_tokens
from vllm_audit.gateway.planning import Plan
from vllm_audit.gateway.reply_filter import ReplyFilter


def sample_of(
    plan: Plan, reading: ReplyFilter, response: str, is_whole: bool
) -> AuditedAnswer:
    (name, subject), provider, ask = plan.key, plan.provider, reading.ask
    request, model = ask.sent, ask.sent.get("model")
    is_retry = ask is not plan.ask
    if plan.has_learned_pin and not reading.has_artifact:
        # Another engine has passed over the pin, and so has promised nothing.
        request = {key: value for key, value in request.items() if key != "profile"}
    # The operator has this promise from a provider that cannot refuse a pin.
    is_promised = not is_retry and request.get("profile") is None
    return AuditedAnswer(
        name,
        ask.route,
        request,
        response,
        draw := _draw(plan, reading),
        provider.models.get(model) if isinstance(model, str) else None,
        (provider.profile or None) if is_promised else None,
        _refused(plan) if is_retry else _left_out(plan, reading) if is_whole else None,
        subject,
        is_draw_fixed=provider.draw is not None,
        sampler=provider.sampler if draw == "vllm" else None,
        policy=provider.policy,
    )


def _draw(plan: Plan, reading: ReplyFilter) -> DrawName:
    sent = reading.ask.sent
    if reading.ask.route == MESSAGES:
        return "any"
    if reading.has_artifact and sent.get("inference_id") is not None:
        return "contract"
    return "vllm" if has_seed(sent) and plan.provider.draw != "any" else "any"


def _refused(plan: Plan) -> str | None:
    if plan.required or plan.provider.profile:
        return "It refused a request for the draw or the profile that it is held to."
    return None


def _left_out(plan: Plan, reading: ReplyFilter) -> str | None:
    ask = plan.ask
    if AddedField.ARTIFACT in plan.required and not reading.has_artifact:
        return "It left out the artifact that it is held to."
    owes_tokens = plan.provider.draw == "vllm" and shows_tokens(ask.sent, ask.route)
    if owes_tokens and not reading.has_tokens:
        return "It left out the tokens that it is held to."
    return None
