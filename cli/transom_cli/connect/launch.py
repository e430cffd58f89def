"""How to start an agent: its command, and the changes to its environment."""

import os
import shlex
import shutil
import signal
from dataclasses import dataclass, field
from typing import NoReturn

from transom.errors import SetupError
from transom_cli.serve.credentials import SECRETS

PROVIDER = "transom-connect"  # agents merge tables by name, and the user may have written a "transom"
KEY_VARIABLE = "TRANSOM_CONNECT_KEY"
# The model can read the environment. A server's shell may hold other tenants' keys.
_SERVER_SECRETS = [f"TRANSOM_{secret.upper()}" for secret in SECRETS]
_NO_KEY = "unused"  # without one, an agent would ask for its vendor's login, or send it


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    merged: dict[str, str] = field(default_factory=dict)  # of those, with the user's own values added
    key_variable: str = KEY_VARIABLE
    removed: list[str] = field(default_factory=list)

    def start(self, key: str | None, package: str) -> NoReturn:
        """The agent takes this process's place, so a key given as a flag leaves the process list."""
        name = self.command[0]
        if not (program := shutil.which(name)):
            raise SetupError(f"{name} is not on PATH. Install it with: npm install -g {package}")
        removed = {*self.removed, *_SERVER_SECRETS}
        kept = {variable: value for variable, value in os.environ.items() if variable not in removed}
        ours = self.variables | self.merged | {self.key_variable: key or _NO_KEY}
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the agent would inherit
        try:
            os.execve(program, self.command, kept | ours)
        except OSError as error:
            raise SetupError(f"cannot start {program}: {error.strerror}") from None

    def script(self, needs_key: bool) -> str:
        """A subshell, so that pasting it changes nothing in the user's own shell."""
        key = '"${TRANSOM_API_KEY%% *}"' if needs_key else _NO_KEY
        command = shlex.quote(self.command[0])
        for word in self.command[1:]:
            command += (" \\\n    " if word.startswith("-") else " ") + shlex.quote(word)
        refusal = '[ -z "${0}" ] || {{ echo "{0} is set; use transom connect, which keeps it" >&2; exit 1; }}'
        lines = [
            *([': "${TRANSOM_API_KEY:?}"'] if needs_key else []),
            *map(refusal.format, self.merged),
            *([f"unset {shlex.join(self.removed)}"] if self.removed else []),
            *(f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()),
            f"export {self.key_variable}={key}",
            f"unset {shlex.join(_SERVER_SECRETS)}",
            f'exec {command} "$@"',
        ]
        return "(\n" + "".join(f"  {line}\n" for line in lines) + ")"
