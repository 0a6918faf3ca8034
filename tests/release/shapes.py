# SPDX-License-Identifier: Apache-2.0
"""Describes a command's flags and a reply's fields, without their prose."""


def flags_of(parser):
    """Of each subcommand."""
    return {
        name: {
            flag: described
            for action in command._actions
            for flag, described in _flags(action)
        }
        for name, command in parser._subparsers._group_actions[0].choices.items()
    }


def _flags(action):
    for flag in action.option_strings:
        yield flag, "switch" if action.nargs == 0 else f"default {action.default}"
        if action.choices:
            yield f"{flag} takes", sorted(map(str, action.choices))


def shape(value):
    """JSON with types in place of values, and a list's first item for the list."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shape(item) for item in value[:1]]
    return {int: "number", float: "number"}.get(type(value), type(value).__name__)
