# SPDX-License-Identifier: Apache-2.0
"""Makes bundles with the real commands, and edits them as a forger would."""

import hashlib
import html
import io
import json
import os
import re
import subprocess
import zipfile
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple

from aiohttp import web

from tests.support.stand_ins import serving
from tests.support.toy_models import ToyEngine, ToyReference, toy_request
from vllm_audit.commands import main
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import DEFAULT


class Done(NamedTuple):
    status: int
    out: str
    err: str


def run(*args):
    with redirect_stdout(out := io.StringIO()), redirect_stderr(err := io.StringIO()):
        status = main(list(map(str, args)))
    return Done(status, out.getvalue(), err.getvalue())


def text_of(page):
    page = re.sub(
        r"<(style|script|svg)\b.*?</\1>|<p [^>]*popover>.*?</p>", "", page, flags=re.S
    )
    page = re.sub(r"</?(b|bdi|code|button|mark)\b[^>]*>", "", page)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def commands_in(page):
    return list(map(html.unescape, re.findall(r'\bcommand">(.*?)</', page)))


def as_printed(command, folder, **variables):
    """A shell reads the words, and this process runs them, which is quicker."""
    shell = f"printf '%s\\0' {command}"
    own = subprocess.check_output(
        shell, shell=True, env=os.environ | variables, text=True
    )
    program, *words, _ = own.split("\0")
    assert program == "vllm-audit"
    with chdir(folder):
        return run(*words)


@contextmanager
def toy_validator(judge=None):
    judge = judge or Judge(ToyReference(), DEFAULT)

    async def validate(http):
        result = await judge.validate(await http.json())
        return web.json_response(text=result.model_dump_json())

    app = web.Application()
    app.router.add_post("/v1/chat/completions/validate", validate)
    with serving(app) as url:
        yield url


def toy_records(numbers, error, tokens, **more):
    records = []
    for number in numbers:
        request = toy_request(number, max_tokens=tokens, temperature=1, model="toy")
        response = ToyEngine(error).answer(request) | {"id": f"chatcmpl-{number}"}
        own = {"request": request, "response": response, "time": 1_790_000_000 + number}
        records.append(own | {"sampler": "v2"} | more)
    return records


def judge(folder, records, *options, name="acme"):
    (path := folder / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    return run("import", path, "--provider", name, "--concurrency", 1, *options)


def export(folder, db, *options, name="acme"):
    path = folder / "case.zip"
    done = run("export", "--provider", name, "--output", path, "--db", db, *options)
    assert done.status == 0, done
    return path


def checked(path):
    done = run("check", path, "--json")
    assert done.status == (
        1 if (found := json.loads(done.out or "{}")).get("repeats_fraud") else 3
    ), done
    return found


def files_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def lines_of(files, name):
    return list(map(json.loads, files[name].splitlines()))


def write_zip(path, files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def rehashed(files):
    manifest = json.loads(files["case.json"])
    manifest["sha256"] = {
        n: hashlib.sha256(files[n]).hexdigest() for n in manifest["sha256"]
    }
    manifest["answers"] = len(files["records.jsonl"].splitlines())
    return files | {"case.json": json.dumps(manifest).encode()}


def edited(files, name, change):
    """`change` gets the lines of that file."""
    change(lines := lines_of(files, name))
    return files | {name: "".join(json.dumps(each) + "\n" for each in lines).encode()}
