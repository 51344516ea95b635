"""A worker process that can crash, hang or run out of memory without taking its parent along."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]


class WorkerError(Exception):
    pass


class Worker:
    """Speaks one line of JSON at a time with `serve`, run by `python -m module`."""

    def __init__(self, python: str, module: str, timeout: float) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        try:
            # -P keeps the working directory off the path; a new session keeps Ctrl-C away.
            self._process = subprocess.Popen(
                [python, "-P", "-m", module],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log,
                bufsize=0, start_new_session=True,
            )  # fmt: skip
        except OSError as error:
            self._log.close()
            raise WorkerError(f"cannot start {python}: {error.strerror}") from None

    def ask(self, request: Message) -> Message:
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        deadline, line = time.monotonic() + self._timeout, b""
        while not line.endswith(b"\n"):
            if not select.select(
                [self._process.stdout], [], [], max(0, deadline - time.monotonic())
            )[0]:
                raise WorkerError(
                    f"no answer in {self._timeout:g} s; raise the timeout if that is too short"
                )
            if not (part := self._process.stdout.read(65536)):
                raise WorkerError(self._cause_of_death())
            line += part
        try:
            reply: Message = json.loads(line)
        except ValueError:
            raise WorkerError(f"the worker answered {line[:80]!r}") from None
        return reply

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return "the worker was killed, probably for lack of memory"
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        return ": ".join([f"the worker ended with {ending}", *last])

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with self._process, self._log:
            pass


def serve(answer: Callable[[Message], Message]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
