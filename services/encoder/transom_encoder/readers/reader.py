"""The encoder's end of one reader. It believes nothing that the reader says."""

import logging
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from transom.errors import MediaError
from transom.serving.process import describe_exit
from transom_encoder.files.blob import Blob
from transom_encoder.files.findings import most_findings_bytes
from transom_encoder.readers.messages import (
    Done,
    Job,
    OutOfDisk,
    OutOfMemory,
    Refused,
    Setup,
    receive_answer,
    receive_into,
    send,
)

logger = logging.getLogger(__name__)

_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE")
_SPARING = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # unused address space counts as memory


class Reader:
    """Make it on a thread that lasts: the kernel ends the process with that thread."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._is_set_up, self._ended_because = setup, False, ""
        self._channel, theirs = socket.socketpair()
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _SPARING
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            # Without a preexec_fn this is a vfork, whose cost does not grow with the encoder's memory.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "transom_encoder.readers.child"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=variables,
            )

    @property
    def is_usable(self) -> bool:
        return not self._ended_because and self._process.poll() is None

    def end(self, because: str) -> None:
        """It does not wait. A call in progress fails with this reason."""
        self._ended_because = self._ended_because or because
        self._process.kill()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.end("the decoder was stopped")
        self._channel.close()
        self._process.wait()

    def ask(self, job: Job | None, files: Sequence[Blob], kind: Any, pixels: memoryview | None) -> Any:
        """Returns an answer of that `kind`, and fills `pixels`. Without a job, it only awaits the start."""
        try:
            answer = self._converse(job, files, kind, pixels)
        except (EOFError, OSError):
            self._process.kill()  # one that is already exiting keeps its own status
            self.end(f"the process that decoded it {describe_exit(self._process.wait())}")
        except (ValueError, msgspec.MsgspecError):
            self.end("the process that decoded it gave an answer that makes no sense")
        else:
            match answer:
                case Refused(reason):
                    raise MediaError(reason)
                case OutOfDisk(errno):
                    raise OSError(errno, os.strerror(errno))
                case OutOfMemory():  # libraries do not always recover from that
                    limit = f"{self._setup.memory_bytes:,} bytes"
                    self.end(f"decoding it takes over {limit} of memory (--media-memory)")
                case _:
                    return answer
        logger.warning("reader %d was ended: %s", self._process.pid, self._ended_because)
        raise MediaError(self._ended_because)

    def _converse(self, job: Job | None, files: Sequence[Blob], kind: Any, pixels: memoryview | None) -> Any:
        most = most_findings_bytes(self._setup.limits)
        if not self._is_set_up:
            send(self._channel, self._setup)
            if isinstance(answer := receive_answer(self._channel, Done | Refused, most), Refused):
                self.end(answer.reason)
                return answer
            self._is_set_up = True
        if job is None:
            return Done()
        send(self._channel, job, [file.fileno() for file in files])
        answer = receive_answer(self._channel, kind | Refused | OutOfMemory | OutOfDisk, most)
        if pixels is not None and isinstance(answer, Done):
            if answer.pixel_bytes != pixels.nbytes:
                raise ValueError("the pixels have another size")
            receive_into(self._channel, pixels)
        return answer
