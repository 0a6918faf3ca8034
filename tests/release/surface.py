# SPDX-License-Identifier: Apache-2.0
"""Describes what users of the installed `vllm` can depend on, in sections.

As a program, it writes them all to a file. It imports the release's paths on purpose.
"""

import argparse
import dataclasses
import io
import json
import os
import re
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

from fastapi import FastAPI
from prometheus_client.metrics import MetricWrapperBase

from tests.release import auditor_surface, python_names
from tests.release.shapes import flags_of, shape
from tests.support import saved_answers
from tests.v1.validation.go_command import run_go_tool
from vllm import CompletionOutput, SamplingParams, envs
from vllm.entrypoints.cli import validate
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion
from vllm.entrypoints.openai.responses import protocol as responses

FIXTURES = Path(__file__).parents[1] / "v1/validation/fixtures"
STORED = ("1.0.0", "1.1.0", "greedy", "stream")
_SERVER = "vllm.entrypoints.openai.validation"


def command_flags():
    subparsers = argparse.ArgumentParser().add_subparsers()
    return flags_of(validate.cmd_init()[0].subparser_init(subparsers))


def command_runs():
    """The exit status of each run, and the fields of each object that it prints."""
    honest, greedy = _stored("1.0.0"), _stored("greedy")
    swapped = _stored("1.0.0")
    position = swapped["response"]["choices"][0]["artifact"]["positions"][0]
    position["token"] = min(set(position["logprobs"]) - {position["token"]})
    many = [saved_answers.made_up_record(f"id-{n}", 64, 1) for n in range(20)]

    def answer(body, request):
        return saved_answers.Reply(saved_answers.made_up_result(body, score=0.002))

    with tempfile.TemporaryDirectory() as folder:
        path, policy = Path(folder, "answers.jsonl"), f"{folder}/policy.json"

        def run(records, command, *options):
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
            with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()):
                status = validate.main([command, str(path), "--json", *options])
            printed = map(json.loads, out.getvalue().splitlines())
            return {"exit": status} | {o["object"]: shape(o) for o in printed}

        with saved_answers.stand_in_server(answer) as url:
            calibrate = partial(
                run, many, "calibrate", "--url", url, "--output", policy
            )
            calibrated = calibrate()
            # A policy names its format, and only format 1 has the released bets.
            if (older := calibrate("--format", "1")).get("calibration"):
                bets = older["calibration"]["policy"]["bets"]
                calibrated["calibration"]["policy"]["bets"] = bets
            return {
                "check fraud": run([swapped], "check"),
                "check on a server": run(many[:1], "check", "--url", url),
                "check a bad record": run([{}], "check"),
                "check honest": {"exit": run([honest], "check")["exit"]},
                "check inconclusive": {"exit": run([greedy], "check")["exit"]},
                "an unknown flag": run([honest], "check", "--no-such-flag"),
                "explain": run([swapped], "explain"),
                "calibrate": calibrated,
            }


def exit_statuses():
    return python_names.describe(resolve_name(f"{validate.__name__}.exits:Exit"))


def routes():
    app = FastAPI()
    resolve_name(f"{_SERVER}.api_router:attach_router")(app)
    api = app.openapi()
    return {
        f"{method.upper()} {path}": _route(route, api["components"]["schemas"])
        for path, methods in api["paths"].items()
        for method, route in methods.items()
    }


def validate_route():
    return routes()["POST /v1/chat/completions/validate"]


def _route(route, definitions):
    result = route["responses"]["200"]["content"]["application/json"]["schema"]
    described = {
        "statuses": sorted(route["responses"]),
        "response": _fields(result, definitions),
    }
    if "requestBody" in route:
        body = route["requestBody"]["content"]["application/json"]["schema"]
        described["body"] = sorted(body["properties"])
        described["required"] = " ".join(body["required"])
    return described


def added_fields():
    """The fork's fields on upstream's classes."""
    ours = {"inference_id", "enforced_tokens", "validation"}
    ours |= {"artifact", "artifact_offset", "profile", "logprobs_mode"}
    models = (
        chat.ChatCompletionRequest,
        chat.ChatCompletionResponse,
        chat.ChatCompletionResponseChoice,
        chat.ChatCompletionResponseStreamChoice,
        completion.CompletionRequest,
        completion.CompletionResponseChoice,
        responses.ResponsesRequest,
        responses.ResponsesResponse,
    )
    fields = {model.__name__: model.model_fields for model in models} | {
        "SamplingParams": SamplingParams.__struct_fields__,
        "CompletionOutput": [f.name for f in dataclasses.fields(CompletionOutput)],
    }
    enforced = resolve_name(f"{_SERVER}.chat_fields:EnforcedTokens").model_json_schema()
    choice = chat.ChatCompletionResponseChoice.model_json_schema()
    return {name: sorted(ours.intersection(f)) for name, f in fields.items()} | {
        "enforced_tokens": _fields(enforced, enforced["$defs"]),
        "artifact": _fields(choice["properties"]["artifact"], {}),
    }


def reasons():
    codes = resolve_name(f"{_SERVER}.verdicts:Reason")
    return {code.value: f"{code.verdict}, fault: {code.fault}" for code in codes}


def metrics():
    made = vars(resolve_name(f"{_SERVER}.metrics:validation_metrics")()).values()
    return {
        family.name: {"type": family.type, "labels": list(metric._labelnames)}
        for metric in made
        if isinstance(metric, MetricWrapperBase)
        for family in metric.describe()
    }


def environment():
    def read(name, **variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return envs.environment_variables[name]()

    return {
        name: {"unset": read(name), "set to 1": read(name, **{name: "1"})}
        for name in envs.environment_variables
        if re.match("VLLM_(DETERMINISTIC|VALIDATION|GONKA)_", name)
    }


def go_exports():
    program = Path(__file__).with_name("go_exports.go")
    return json.loads(run_go_tool("run", program).stdout)


def stored_answers():
    check = resolve_name(f"{_SERVER}.replay:validate_offline")
    kept = {"verdict", "reason", "fault", "digest", "replay"}
    return {n: check(_stored(n)).model_dump(mode="json", include=kept) for n in STORED}


def stored_policy():
    """What the policy says of 64 positions that all have one score."""
    path = FIXTURES / "policy/format-1.json"
    policy = resolve_name(f"{_SERVER}.policy:Policy").load(path)
    judgements = {}
    for score in (0.0, 0.01, 0.03, 0.3):
        body = {"request": {"max_tokens": 64}, "per_position": True}
        result = saved_answers.made_up_result(body, score=score)
        scores = resolve_name(f"{_SERVER}.protocol:PositionScores")
        judged = resolve_name(f"{_SERVER}.betting:judge")(
            scores(**result["distance"]["positions"]), policy
        )
        judgements[str(score)] = f"{judged.verdict}, {judged.log10_evidence:.6f}"
    return judgements


def stored_scores():
    """What each stored policy says of a real honest answer, and of a real fraud."""
    lines = (FIXTURES / "scores.jsonl").read_text().splitlines()
    judgements = {}
    for name in "format-1", "format-2":
        load = resolve_name("vllm.validation.distance.policy:Policy").load
        policy = load(FIXTURES / f"policy/{name}.json")
        for line in lines:
            model = resolve_name("vllm.validation.result:ValidationResponse")
            result = model.model_validate_json(line)
            judged = resolve_name("vllm.validation.distance.evidence:judge")(
                result.distance.positions, policy
            )
            judgements[f"{name}, {result.verdict}"] = (
                f"{judged.verdict}, {judged.log10_evidence:.6f}"
            )
    return judgements


SECTIONS = {
    section.__name__: section
    for section in (
        *(command_flags, command_runs, exit_statuses, validate_route, added_fields),
        *(reasons, metrics, environment, go_exports, stored_answers, stored_policy),
        *(routes, stored_scores, *auditor_surface.SECTIONS),
    )
}


def _stored(name):
    return json.loads((FIXTURES / f"artifact-{name}.json").read_text())


def _fields(schema, definitions):
    """A JSON schema with the same economy. Null is left out of a choice."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        # A result holds its choices' results, which would never end.
        return _fields(definitions[name], definitions | {name: {"type": name}})
    if "anyOf" in schema:
        return _fields(schema["anyOf"][0], definitions)
    if "properties" in schema:
        return {k: _fields(v, definitions) for k, v in schema["properties"].items()}
    if "items" in schema:
        return [_fields(schema["items"], definitions)]
    return schema["type"]


def _to_text(value, indent=""):
    """JSON in which whatever fits stays on one line."""
    line = json.dumps(value)
    if not isinstance(value, dict) or len(line) < 100:
        return line
    inner = indent + " "
    rows = (f"{inner}{json.dumps(k)}: {_to_text(v, inner)}" for k, v in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def main(output):
    python = python_names.describe_checkout()
    sections = {name: describe() for name, describe in SECTIONS.items()}
    del sections["validate_route"]  # It is one of `routes`.
    Path(output).write_text(_to_text({"python": python} | sections) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
