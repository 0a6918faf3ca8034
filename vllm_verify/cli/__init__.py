# SPDX-License-Identifier: Apache-2.0
"""The commands that read saved answers, for the fork and the auditor alike."""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from vllm_verify.cli.exits import CommandError, Exit, Interrupted
from vllm_verify.cli.terminal import complain, discard_output
from vllm_verify.display.text import printable
from vllm_verify.saved.text import Unreadable


def run_command(name: str, run: Callable[[TextIO], int]) -> int:
    """Return the exit status, however `run` ends. It writes its results to a file."""
    try:
        with _reserved_stdout() as out:
            status = run(out)
            out.flush()
            return status
    except BrokenPipeError:
        discard_output(sys.stdout)
        return Exit.BROKEN_PIPE
    except (CommandError, Unreadable, OSError) as error:
        complain(str(error), name)
        return Exit.WRONG_CALL
    except Interrupted as interrupt:
        return interrupt.status
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BaseException:
        # Python's own status for this is 1, which here would mean fraud.
        print(printable(traceback.format_exc(), keep="\n"), end="", file=sys.stderr)
        return Exit.CRASH


@contextmanager
def _reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and send all else that is written there to stderr."""
    out = sys.stdout
    if hasattr(out, "reconfigure"):
        out.reconfigure(errors="backslashreplace", line_buffering=True)
    handlers = [
        handler
        for handler in logging.getLogger("vllm").handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is out
    ]
    for handler in handlers:
        handler.setStream(sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            yield out
    finally:
        for handler in handlers:
            handler.setStream(out)
