# SPDX-License-Identifier: Apache-2.0
"""Where each module of a release has gone."""

from vllm_verify.moved import Move as Move
from vllm_verify.moved import OldPaths, each, to

_SERVER, _CLI = "vllm.entrypoints.openai.validation", "vllm.entrypoints.cli.validate"
_ENGINE, _CORE, _NEW = "vllm.v1.deterministic", "vllm.validation", "vllm_verify"
_CHAT, _WIRE, _OLD = f"{_SERVER}.routes.chat", f"{_CORE}.wire", f"{_CORE}.distance"
_SCORING, _CASES, _RUN = f"{_CORE}.scoring", f"{_CORE}.cases", f"{_NEW}.commands"
_READERS = "bare canonical choices events extras fields logprobs message routes shapes"
_RESHAPING = "reshaping reshaping.choices reshaping.completions reshaping.responses"
_POLICIES = "built_in fitting mean_bets mean_fitting noise policy power"
_CONTRACTS_OWN = {"Case": "ContractCase", "SentRequest": "ContractRequest"} | {
    f"read_{name}": f"read_contract_{name}" for name in ("case", "request")
}

MOVED = {
    **each(_CORE, _NEW, "differences result verdicts"),
    **each(_WIRE, f"{_NEW}.wire", f"{_READERS} {_RESHAPING} signature stored"),
    **each(_OLD, _SCORING, "kept_set one_position own_list rows"),
    **each(_OLD, f"{_NEW}.scores", "gaps similarity views"),
    **each(_OLD, f"{_NEW}.policies", _POLICIES),
    **each(_OLD, f"{_NEW}.evidence", "bare ledger pool rarity report"),
    **each(_CLI, f"{_NEW}.saved", "executors pairs records"),
    **each(_CLI, _RUN, "exits files interrupts outcomes progress similarity terminal"),
    **each(_CLI, f"{_RUN}.check", "histogram listing report tally"),
    **each(_CLI, f"{_RUN}.calibrate", "samples"),
    **each(_CLI, f"{_CLI}.replaying", "draws shading vocabulary"),
    **each(_CLI, f"{_NEW}.wire", "encoding"),
    **each(_SERVER, _WIRE, "answer artifact"),
    **each(_ENGINE, f"{_ENGINE}.executing", "admission header self_test"),
    **each(_ENGINE, f"{_ENGINE}.measuring", "measure shaping"),
    f"{_SERVER}.bare": to(f"{_NEW}.judging"),
    f"{_SERVER}.bare.differences": to(f"{_NEW}.judging.prompts"),
    f"{_SERVER}.bare.inquiry": to(f"{_NEW}.judging.bare"),
    f"{_SERVER}.bare.tokens": to(f"{_NEW}.judging.tokens"),
    f"{_ENGINE}.measuring.bare": to(f"{_ENGINE}.measuring.lists"),
    _OLD: to(_SCORING),
    f"{_OLD}.errors": to(f"{_NEW}.scores.errors", f"{_SCORING}.draw_errors"),
    f"{_OLD}.evidence": to(f"{_NEW}.evidence.betting"),
    f"{_OLD}.scores": to(f"{_SCORING}.scores", f"{_NEW}.scores.arrays"),
    f"{_CORE}.choices": to(_CASES, f"{_NEW}.choices"),
    f"{_CORE}.contracts": to("vllm.v1.sample.deterministic_utils", f"{_NEW}.verdicts"),
    f"{_WIRE}.digest": to(f"{_WIRE}.answer_digest", f"{_NEW}.wire.digest"),
    f"{_WIRE}.document": to(f"{_NEW}.wire.document", f"{_WIRE}.positions"),
    f"{_WIRE}.request": to(f"{_NEW}.wire.request", _CASES, **_CONTRACTS_OWN),
    f"{_CLI}.calibrate": to(
        f"{_RUN}.calibrate", f"{_CLI}.commands", run="run_calibrate"
    ),
    f"{_CLI}.check": to(f"{_RUN}.check", f"{_CLI}.commands", run="run_check"),
    f"{_CLI}.client": to(f"{_RUN}.retrying", Client="Retrying"),
    f"{_SERVER}.api_router": to(f"{_SERVER}.routes.api_router", f"{_SERVER}.endpoint"),
    f"{_SERVER}.betting": to(f"{_OLD}.evidence", f"{_OLD}.mean_bets"),
    f"{_SERVER}.case": to(f"{_WIRE}.request"),
    f"{_SERVER}.chat_fields": to(f"{_CHAT}.fields", f"{_SERVER}.routes.fields"),
    **each(_SERVER, _WIRE, "digest document signature"),
    **each(_SERVER, _CHAT, "enforced serving"),
    f"{_SERVER}.gaps": to(f"{_OLD}.gaps"),
    f"{_SERVER}.policy": to(
        f"{_OLD}.policy", f"{_OLD}.mean_bets", f"{_OLD}.mean_fitting"
    ),
    f"{_SERVER}.protocol": to(f"{_NEW}.result"),
    f"{_SERVER}.rendering": to(f"{_CHAT}.adapter"),
    f"{_SERVER}.replay": to(f"{_CORE}.replay", check_evidence="check_answer"),
    f"{_SERVER}.route_guard": to(f"{_SERVER}.routes.guard"),
    f"{_SERVER}.scores": to(f"{_SCORING}.one_position", f"{_OLD}.scores"),
    f"{_SERVER}.support": to(f"{_SCORING}.one_position", f"{_SCORING}.kept_set"),
    f"{_SERVER}.verdicts": to(f"{_NEW}.verdicts"),
    f"{_ENGINE}.collector": to(
        f"{_ENGINE}.transport.collector", EvidenceCollector="RecordCollector"
    ),
    f"{_ENGINE}.evidence": to(
        f"{_ENGINE}.transport.records",
        EvidenceTensors="RecordTensors",
        StepEvidence="StepRecords",
    ),
    f"{_ENGINE}.scorer": to(f"{_ENGINE}.measuring.measurer"),
}
keep_old_paths = OldPaths(MOVED).keep
