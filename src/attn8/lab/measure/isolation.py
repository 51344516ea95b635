"""A worker process that can crash, hang or run out of memory without taking its parent along."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import psutil

Message = dict[str, Any]

_PARENT = "ATTN8_PARENT"  # On Windows, a launcher stands between the two.
_SIGKILL = 9


class WorkerError(Exception):
    pass


class Worker:
    """Speaks one line of JSON at a time with `serve`, which the program calls."""

    def __init__(self, python: str, program: str, timeout: float) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        try:
            # -P keeps the working directory off the path; a new session or group keeps Ctrl-C away.
            self._process = subprocess.Popen(
                [python, "-P", "-c", program],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log,
                env=os.environ | {_PARENT: str(os.getpid())}, start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )  # fmt: skip
        except OSError as error:
            self._log.close()
            raise WorkerError(f"cannot start {python}: {error.strerror}") from None
        # Windows cannot wait on a pipe with a timeout.
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    def _listen(self, replies: IO[bytes]) -> None:
        with replies:
            for line in replies:
                self._lines.put(line)
        self._lines.put(b"")

    def ask(self, request: Message) -> Message:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # It has died, as its lack of an answer will show.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        try:
            line = self._lines.get(timeout=min(self._timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise WorkerError(
                f"no answer in {self._timeout:g} s; raise the timeout if that is too short"
            ) from None
        if not line.endswith(b"\n"):
            self._lines.put(b"")  # For whoever asks again.
            raise WorkerError(self._cause_of_death())
        try:
            reply: Message = json.loads(line)
        except ValueError:
            raise WorkerError(f"the worker answered {line[:80]!r}") from None
        return reply

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code == -_SIGKILL:
            return "the worker was killed, probably for lack of memory"
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        return ": ".join([f"the worker ended with {ending}", *last])

    def close(self) -> None:
        assert self._process.stdin
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
        self._process.kill()
        self._process.wait()
        with self._log, contextlib.suppress(OSError):
            self._process.stdin.close()


def serve(answer: Callable[[Message], Message]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


def _end_with_parent() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(int(os.environ.get(_PARENT, os.getppid())))
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
