# SPDX-License-Identifier: Apache-2.0
"""The routes, fields, metrics and codes that the user docs show are served."""

import json
import re

import pytest
import requests
from fastapi import FastAPI
from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families

from tests.audit.asking import post
from tests.release.stored import audit, browse, listed, read_lines, serve_a_copy
from tests.release.user_docs import all_pages, code, page, quoted_in_source
from tests.support.auditor import Auditor, eventually
from tests.support.stand_ins import standing_in
from tests.v1.validation.cli_runner import FIXTURES, check
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.routes.api_router import attach_router
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason


def paths(value, prefix=""):
    """Each field of some JSON, as `outer.inner`. A list adds no step."""
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {p for k, v in items for p in (prefix + k, *paths(v, f"{prefix}{k}."))}


def schema_paths(model):
    """The same, of all that a model can hold."""
    root = model.model_json_schema()

    def example(schema, within):
        if name := schema.get("$ref", "").rpartition("/")[2]:
            # A result holds its choices' results, which would never end.
            return name not in within and example(root["$defs"][name], {*within, name})
        if "properties" in schema:
            return {k: example(v, within) for k, v in schema["properties"].items()}
        inner = [schema["items"]] if "items" in schema else schema.get("anyOf", ())
        return [example(each, within) for each in inner]

    return paths(example(root, set()))


def under(prefix, names):
    return {f"{prefix}.{name}" for name in names}


def test_the_table_of_reasons_is_the_products():
    reasons = page("api").section("Look up a reason")
    shown = {
        name: tuple(code(header))
        for header in reasons.find(r"`\w+`, fault `\w+`")
        for name in reasons.names(header)
    }
    assert shown == {reason: (reason.verdict, reason.fault) for reason in Reason}


def test_reasons_on_other_pages_exist():
    contract = page("contract")
    shown = all_pages().find(r"[Tt]he reason\s+`(\w+)`")
    shown |= contract.names("Check", column=1)
    assert shown - set(Reason) == set()


@pytest.fixture(scope="module")
def fork_routes():
    app = FastAPI()
    attach_router(app)
    return app.openapi()["paths"]


def validate_routes():
    routes = page("api").sentence("Add `inference_id`")
    shown = {f"{route}/validate" for route in routes if "/" in route}
    return shown | all_pages().find(r"/v1/[\w/]+/validate\b")


def test_the_fork_has_its_routes(fork_routes):
    assert validate_routes() == {
        p for p, route in fork_routes.items() if "post" in route
    }
    for path in all_pages().find(r"(?<!tests)/v1/validation/\w+"):
        assert "get" in fork_routes[path]


def test_the_light_validator_has_its_routes(tmp_path):
    plain = page("references").sentence("It also has")
    with Auditor(tmp_path, "validator") as validator:
        replies = {path: validator.get(path).status_code for path in plain}
        assert replies == dict.fromkeys(plain, 200)
        for path in validate_routes():
            reply = requests.post(validator.url + path, json={}, timeout=60)
            assert reply.status_code == 400, path


def test_the_validate_body_and_its_statuses(fork_routes):
    validating = page("api").section("Validate an answer")
    route = fork_routes["/v1/chat/completions/validate"]["post"]
    body = route["requestBody"]["content"]["application/json"]["schema"]["properties"]
    # The stored records are judged with all their fields, in test_stored_samples.py.
    taken = {*body, *read_lines("records.jsonl")[0]}
    assert validating.names("Field") - taken == set()
    statuses = {s for row in validating.rows("Status") for s in row[0].split(", ")}
    assert statuses == route["responses"].keys()


def test_requests_have_their_fields():
    shown = {"inference_id", "profile"}
    for request in ChatCompletionRequest, CompletionRequest, ResponsesRequest:
        assert shown <= request.model_fields.keys(), request
    (example,) = page("api").section("Force an answer's tokens").blocks("json")
    chat = schema_paths(ChatCompletionRequest)
    named = set(re.findall(r'"([a-z_]+)":', example)) | {"logprobs_mode"}
    assert named - {path.rpartition(".")[2] for path in chat} == set()
    assert all_pages().spans(r"enforced_tokens\.\w+") - chat == set()


def test_a_result_has_its_fields():
    validating = page("api").section("Validate an answer")
    shown = paths(validating.json_examples())
    shown |= validating.sentence("may also have")
    shown |= all_pages(but="python-api").spans(r"(distance|replay)\.\w+")
    shown |= under("distance.positions", validating.names("Score"))
    entry = page("references").sentence("each entry of") - {"lineup"}
    shown |= under("lineup", entry)
    assert shown - schema_paths(ValidationResponse) == set()


def test_check_prints_its_fields(tmp_path):
    cli = page("cli")
    (tmp_path / "bad.jsonl").write_text("{}")
    printed = check(FIXTURES / "artifact-1.0.0.json", tmp_path / "bad.jsonl").objects
    options = "--json", "--similarity", "--processes", "1"
    record = read_lines("records.jsonl")[0]
    # A similarity needs an answer that has logprobs.
    record["response"]["choices"][0] |= record["reference"]["choices"][0]
    (tmp_path / "pair.json").write_text(json.dumps(record))
    printed += audit("check", "pair.json", *options, cwd=tmp_path)[1]
    for name, fields in cli.rows("`object`"):
        found = paths([each for each in printed if each["object"] == code(name)[0]])
        assert set(code(fields)) - {"--similarity"} - found == set(), name
    shown = under("executors", cli.names("Field of each of `executors`"))
    assert shown - paths(printed) == set()


def test_the_forks_metrics():
    found = {
        family.name + "_total" * (family.type == "counter"): set(metric._labelnames)
        for metric in vars(validation_metrics()).values()
        if isinstance(metric, MetricWrapperBase)
        for family in metric.describe()
    }
    rows = page("operations").rows("Metric")
    assert found == {code(name)[0]: set(code(labels)) for name, labels, _ in rows}
    served = {family.name for family in REGISTRY.collect()}
    assert {name.removesuffix("_total") for name in found} <= served


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """An auditor with something to show in every field, and its stand-in, which
    judges the stored database's waiting answers and then goes down."""
    folder = tmp_path_factory.mktemp("troubled")
    with standing_in() as stand_in:
        options = (
            *("--provider", f"acme={stand_in.url}/v1", "--validator", stand_in.url),
            *("--reference", f"{stand_in.url}/v1", "--reference-budget", "1000"),
            *("--model", "another", "--webhook", f"{stand_in.url}/hook"),
        )
        with serve_a_copy(folder, "--sample-rate", "1", *options) as auditor:
            eventually(lambda: not listed(auditor, "verdict=waiting"), 30)
            for number in range(4):
                post(auditor, messages=[{"role": "user", "content": str(number)}])
            eventually(lambda: auditor.provider("acme")["error_nats"], 30)
            stand_in.validator_is_up = False
            post(auditor)
            post(auditor, use_beam_search=True)
            eventually(lambda: auditor.provider("acme")["skipped"], 30)
            eventually(lambda: auditor.provider("acme")["waiting"], 30)
            yield auditor, stand_in


def test_the_auditor_has_its_pages(troubled):
    auditor, docs = troubled[0], page("auditor")
    answer = min(listed(auditor))
    for address in docs.names("Address"):
        path = address.replace("NAME", "bargain").replace("ID", answer)
        assert browse(auditor, path).status_code == 200, address


def test_each_parameter_narrows_the_answers(troubled):
    auditor = troubled[0]
    values = {"verdict": "fraud", "since": "9000-01-01", "until": "2000-01-01"}
    values |= {"provider": "steady", "before": "1", "after": "1"}
    for name in page("auditor").sentence("You can filter"):
        kept = listed(auditor, f"{name}={values.get(name, 'unheard-of')}")
        assert kept < listed(auditor), name


def test_the_auditor_has_its_actions(troubled):
    for path in page("acting").spans(r"/actions/.+"):
        # A route that is there takes only a POST.
        assert troubled[0].get(path).status_code == 405, path


def test_the_auditors_api_has_its_fields(troubled):
    acting, references = page("acting"), page("references")
    named, _ = references.json_examples()
    shown = paths(page("auditor").json_examples()) | paths([named], "providers.")
    shown |= under("providers", acting.sentence("say where") - {"/api/providers"})
    history = acting.sentence("lists each earlier") - {"history", "/api/providers"}
    shown |= under("providers.history", history)
    assert shown - paths(troubled[0].get("/api/providers").json()) == set()


def test_the_webhook_has_its_fields(troubled):
    auditor, stand_in = troubled
    form = {"provider": "steady", "note": "To have its state change"}
    requests.post(f"{auditor.url}/actions/dismiss", form, timeout=60).raise_for_status()
    notice = eventually(lambda: stand_in.notices, 30)[-1]
    assert page("auditor").sentence("The webhook gets") - notice.keys() == set()


def test_the_auditors_metrics(troubled):
    families = text_string_to_metric_families(troubled[0].get("/metrics").text)
    found = {s.name: s.labels.keys() for family in families for s in family.samples}
    assert all_pages().spans(r"vllm_audit_\w+") - found.keys() == set()
    for row in page("auditor").rows("`vllm_audit_`"):
        names, labels = map(code, row)
        own = [
            found[f"vllm_audit_{name}"] - {"provider", "validator"} for name in names
        ]
        assert set().union(*own) == set(labels), names


def test_states_causes_and_kinds_are_in_the_source():
    """Most take an outage or a cheat to see, and have tests of their own."""
    findings = page("findings")
    shown = page("buyer").names("State") | page("auditor").names("Cause")
    shown |= findings.names("`kind`") | findings.sentence("The causes of")
    shown |= page("references").sentence("tokens came from") - {"token_source"}
    shown |= all_pages().find(r"skipped as `(\w+)`")
    assert shown - quoted_in_source("vllm_audit", "vllm_verify") == set()
