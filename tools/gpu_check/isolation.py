# SPDX-License-Identifier: Apache-2.0
"""Runs a step in a process of its own. A CUDA fault or a hang then ends only that step,
and the next one finds the cards empty."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class Crashed(Exception):
    pass


def call_apart(function: str, *args: Any, seconds: float) -> Any:
    """`function` is "module:name", and only the new process imports it."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_call, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise Crashed(f"it did not end in {seconds:g} seconds")
        result = receiver.recv()
    except EOFError:
        process.join()
        raise Crashed(f"its process died with status {process.exitcode}") from None
    finally:
        assert process.pid is not None
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Any server that it left.
        process.join()
    if isinstance(result, Crashed):
        raise result
    return result


def _call(sender: Connection, function: str, args: tuple[Any, ...]) -> None:
    os.setsid()
    os.set_inheritable(sender.fileno(), False)  # Or a server would hide our death.
    try:
        result = pkgutil.resolve_name(function)(*args)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).partition("\n")[0][:200]
        result = Crashed(f"{type(error).__name__}: {first_line}")
    sys.stdout.flush()
    sender.send(result)
