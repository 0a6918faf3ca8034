# SPDX-License-Identifier: Apache-2.0
"""Says where a description breaks an earlier one. Additions break nothing."""

import ast

ANY_VALUE = "any value"
TYPE_ALIAS = "a type alias"


def breaks(old, new, path=""):
    """Yields a sentence for each removal or change."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif not _keeps(old, new):
        yield f"{path} was {old!r}, and is {new!r}"


def _keeps(old, new):
    if old == ANY_VALUE or (old == TYPE_ALIAS and isinstance(new, dict)):
        return True
    if isinstance(old, list) and isinstance(new, list):
        rest = iter(new)
        return all(any(not any(breaks(a, b)) for b in rest) for a in old)
    if _is_signature(old) and _is_signature(new):
        return _takes_the_same_calls(old, new)
    return old == new


def _is_signature(value):
    return isinstance(value, str) and value.startswith(("def (", "async def ("))


def _takes_the_same_calls(old, new):
    old_order, old_defaults, old_traits = _parse(old)
    new_order, new_defaults, new_traits = _parse(new)
    return (
        old.startswith("async") == new.startswith("async")
        and old_traits <= new_traits
        and old_order == new_order[: len(old_order)]
        and old_defaults.keys() <= new_defaults.keys()
        and all(new_defaults[name] == d for name, d in old_defaults.items() if d)
        and all(d for name, d in new_defaults.items() if name not in old_defaults)
    )


def _parse(signature):
    """The positional names, each name's default or None, and the ways to pass."""
    args = ast.parse(signature.replace("def ", "def f", 1) + ": ...").body[0].args
    positional = args.posonlyargs + args.args
    required = [None] * (len(positional) - len(args.defaults))
    values = required + args.defaults + args.kw_defaults
    defaults = {
        arg.arg: value and ast.unparse(value)
        for arg, value in zip(positional + args.kwonlyargs, values, strict=True)
    }
    traits = {f"{arg.arg}=" for arg in args.args + args.kwonlyargs}
    traits |= {star for star, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
    return [arg.arg for arg in positional], defaults, traits
