# SPDX-License-Identifier: Apache-2.0
"""The commands, flags, settings and variables that the user docs show are taken."""

import argparse
import re
import shlex
import tomllib
from contextlib import suppress
from functools import cache
from unittest import mock

from tests.release.user_docs import all_pages, code, page, quoted_in_source, some
from tools.fork.project import ROOT
from vllm import envs
from vllm.entrypoints.cli import validate
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_audit import commands
from vllm_audit.config.settings import Config, Provider, ReferenceSettings, load_config

PROGRAMS = {"vllm validate": validate.main, "vllm-audit": commands.main}
COMMAND = r"(vllm validate|vllm-audit) ([a-z]+)\b(.*)"
FLAG = r"(?<![\w-])--[a-z][\w-]*"


@cache
def parser_of(program):
    """The very parser that the program would read its arguments with."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse_args,
        suppress(SystemExit),
    ):
        PROGRAMS[program]([])
    return parse_args.call_args.args[0]


def subcommands(program):
    return parser_of(program)._subparsers._group_actions[0].choices


def flags_of(command):
    program, _, name = command.rpartition(" ")
    return subcommands(program)[name]._option_string_actions


def test_whole_command_lines_parse():
    text = "".join(all_pages().blocks("bash", "console", "")).replace("\\\n", " ")
    for program, name, rest in some(re.findall(COMMAND, text)):
        words = shlex.split(rest.partition(" | ")[0], comments=True)
        parser_of(program).parse_args([name, *words])
        # The parser would also take the start of a longer flag.
        flags = {word for word in words if word.startswith("--")}
        assert flags <= flags_of(f"{program} {name}").keys()


def test_commands_in_prose_have_their_flags():
    spans = all_pages().spans(f".*{COMMAND}")
    for program, name, rest in (re.search(COMMAND, span).groups() for span in spans):
        assert {*re.findall(FLAG, rest)} <= flags_of(f"{program} {name}").keys()


def test_make_has_its_targets():
    docs = all_pages()
    lines = {*docs.spans("make .*"), *docs.blocks("bash", "")}
    called = re.findall(r"\bmake((?: [a-z][a-z-]*)+)", "\n".join(lines))
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(some(" ".join(called).split())) - set(targets) == set()


def test_a_flag_named_alone_belongs_to_some_command():
    serve = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    known = set(serve._option_string_actions)
    for program in PROGRAMS:
        for name in subcommands(program):
            known.update(flags_of(f"{program} {name}"))
    # Left out: the flags of the build's tools.
    docs = all_pages(but="building")
    spans = docs.spans(r"([a-z]+ )?--[a-z].*")
    assert {flag for span in spans for flag in re.findall(FLAG, span)} - known == set()


def test_variables_are_read():
    ours = quoted_in_source("vllm_audit", "vllm_verify", "tools/fork", "examples")
    ours |= {*re.findall(r"VLLM_\w+", (ROOT / "tests/conftest.py").read_text())}
    shown = all_pages().find(r"\bVLLM_[A-Z_]+")
    assert shown - ours - envs.environment_variables.keys() == set()


def test_the_forks_variables_are_documented_with_their_defaults(monkeypatch):
    rows = {
        code(row[0])[0]: code(row[1]) for row in page("operations").rows("Variable")
    }
    ours = "VLLM_(DETERMINISTIC|VALIDATION|GONKA)_"
    assert rows.keys() == {n for n in envs.environment_variables if re.match(ours, n)}
    for name, default in rows.items():
        monkeypatch.delenv(name, raising=False)
        value = envs.environment_variables[name]()
        assert value == int(default[0]) if default else not value, name


def test_example_configs_load(tmp_path):
    for block in all_pages().blocks("toml"):
        (tmp_path / "a.toml").write_text(block)
        config = load_config(tmp_path / "a.toml", {})
        assert (
            config.providers.keys() == tomllib.loads(block).get("providers", {}).keys()
        )


def test_tables_of_settings():
    least = {"providers": {"a": {"url": "http://127.0.0.1:8000"}}}
    config, auditor = Config.model_validate(least).model_dump(), page("auditor")
    assert auditor.names("Of a provider") <= config["providers"]["a"].keys()
    for cell, defaults, *_ in auditor.rows("Setting"):
        found = ", ".join(str(config[name]).lower() for name in code(cell))
        assert found == defaults.strip("`"), cell


def test_every_setting_is_documented():
    shown = all_pages().find(r"\w+")
    for settings in Config, Provider, ReferenceSettings:
        assert settings.model_fields.keys() - shown == set()
