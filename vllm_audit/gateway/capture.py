# SPDX-License-Identifier: Apache-2.0
"""Makes a sample of an answer, to be judged on what that answer shows."""

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.gateway.added_fields import AddedField, has_seed, shows_tokens
from vllm_audit.gateway.planning import Plan
from vllm_audit.gateway.reply_filter import ReplyFilter
from vllm_verify.verdicts import Draw
from vllm_verify.wire.routes import Route


def sample_of(
    name: str, plan: Plan, reply: ReplyFilter, response: str, is_whole: bool
) -> AuditedAnswer:
    provider, outgoing = plan.provider, reply.outgoing
    request, model = outgoing.sent, outgoing.sent.get("model")
    is_retry = outgoing is not plan.outgoing
    if plan.has_learned_pin and not reply.has_artifact:
        # Another engine has passed over the pin, and so has promised nothing.
        request = {key: value for key, value in request.items() if key != "profile"}
    # The operator has this promise from a provider that cannot refuse a pin.
    is_promised = not is_retry and request.get("profile") is None
    return AuditedAnswer(
        name,
        outgoing.route,
        request,
        response,
        draw := _draw(plan, reply),
        provider.models.get(model) if isinstance(model, str) else None,
        (provider.profile or None) if is_promised else None,
        _refused(plan) if is_retry else _left_out(plan, reply) if is_whole else None,
        is_draw_fixed=provider.draw is not None,
        sampler=provider.sampler if draw == "vllm" else None,
        policy=provider.policy,
    )


def _draw(plan: Plan, reply: ReplyFilter) -> Draw:
    sent = reply.outgoing.sent
    if reply.outgoing.route == Route.MESSAGES:
        return Draw.ANY
    if reply.has_artifact and sent.get("inference_id") is not None:
        return Draw.CONTRACT
    return Draw.VLLM if has_seed(sent) and plan.provider.draw != "any" else Draw.ANY


def _refused(plan: Plan) -> str | None:
    if plan.required or plan.provider.profile:
        return "It refused a request for the `draw` or `profile` that you have set."
    return None


def _left_out(plan: Plan, reply: ReplyFilter) -> str | None:
    sent, route = plan.outgoing.sent, plan.outgoing.route
    if AddedField.ARTIFACT in plan.required and not reply.has_artifact:
        return "It left out the artifact, which your `draw` setting asks for."
    owes_tokens = plan.provider.draw == "vllm" and shows_tokens(sent, route)
    if owes_tokens and not reply.has_tokens:
        return "It left out the tokens, which your `draw` setting asks for."
    return None
