"""Tries each new grammar in a throwaway process. A schema can overflow llguidance's stack or keep it busy for
minutes, and neither a router nor a decoder may risk that."""

import asyncio
import hashlib
import os
import re
import resource
import signal
import sys
from collections import OrderedDict, defaultdict
from pathlib import Path

from transom.checkpoint.grammar import STACK_BYTES, GrammarCompiler, GrammarError
from transom.serving.process import start_module
from transom_router.errors import ApiError

_CPU_SECONDS, _WAIT_SECONDS = 0.75, 60
_STACK_BYTES = STACK_BYTES // 4
_REMEMBERED_GRAMMARS, _LENGTH_BYTES = 4096, 4


class GrammarCheck:
    """Its helper starts with the first grammar, and ends with the router."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._helper: asyncio.subprocess.Process | None = None
        # Only the first of each size awaits the turn, so many large grammars do not hold up a small one.
        self._turn, self._lines = asyncio.Lock(), defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._problems: OrderedDict[bytes, str] = OrderedDict()

    async def problem(self, grammar: str) -> str:
        """Empty if the grammar can be used."""
        digest = hashlib.sha256(data := grammar.encode()).digest()
        if digest not in self._problems:
            try:
                async with (
                    asyncio.timeout(_WAIT_SECONDS),
                    self._lines[len(data).bit_length() // 3],
                    self._turn,
                ):
                    if digest not in self._problems:
                        self._problems[digest] = await self._ask(data)
            except TimeoutError:
                raise ApiError(
                    429, "too many new schemas are waiting to be checked", code="overloaded"
                ) from None
            if len(self._problems) > _REMEMBERED_GRAMMARS:
                self._problems.popitem(last=False)
        self._problems.move_to_end(digest)
        return self._problems[digest]

    async def _ask(self, data: bytes) -> str:
        if self._helper is None or self._helper.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._helper = await start_module(__name__, self._folder, stdin=pipe, stdout=pipe)
        helper, self._helper = self._helper, None  # one whose answer is left unread cannot be used again
        assert helper.stdin and helper.stdout
        try:
            helper.stdin.write(len(data).to_bytes(_LENGTH_BYTES) + data)
            if not (line := await helper.stdout.readline()):
                raise ApiError(503, "the process that checks schemas was lost")
            self._helper = helper
            return line.decode().strip()
        finally:
            if not self._helper:
                helper.stdin.close()


def _try(compiler: GrammarCompiler, grammar: str) -> str:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            compiler.compile(grammar)
            os._exit(0)
        except GrammarError as error:
            os.write(writer, str(error)[:1000].encode())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, errors="replace") as pipe:
        problem = pipe.read()
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == -signal.SIGPROF:
        return f"it takes over {_CPU_SECONDS:g} s to compile"
    return "it is too deeply nested or too complex" if status else problem and _summary(problem)


def _summary(problem: str) -> str:
    """Without the excerpt of the grammar and the places in it, since the user did not write it."""
    words = re.split(r"\n +\d+ \| |<non-verbose/>|Enable 'coerce", problem)[0]
    return " ".join(re.sub(r"^.*?JSON schema: |^((at )?\d+\(\d+\): )+", "", words).split()) or repr(problem)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    compiler, requests = GrammarCompiler(Path(sys.argv[1])), sys.stdin.buffer
    while length := int.from_bytes(requests.read(_LENGTH_BYTES)):
        print(_try(compiler, requests.read(length).decode()), flush=True)


if __name__ == "__main__":
    main()
