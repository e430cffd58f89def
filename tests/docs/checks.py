"""What can be checked of a page without running it. Each check yields what is wrong."""

import ast
import os
import re
import shlex
from functools import cache
from importlib.util import find_spec
from itertools import dropwhile, groupby, takewhile

from cyclopts import CycloptsError, MissingArgumentError

from tests.docs.pages import ROOT, Page
from transom.errors import SetupError
from transom_cli.main import app

FOLDERS = (".ci", "benchmarks", "charts", "cli", "docker", "docs", "services", "tests", "transom")
_MADE_BY_THE_READER = ("docker/.env",)
_SEPARATORS = ";&|()\n"


@cache
def repository_paths():
    paths = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    return [path for path in paths if "__pycache__" not in path.parts]


def broken_links(page):
    for path, anchor in page.links():
        if not path.exists():
            yield f"a link to {os.path.relpath(path, page.path.parent)}, which does not exist"
        elif anchor and path.suffix == ".md" and anchor not in Page(path).anchors():
            yield f"a link to #{anchor}, which is no heading of {path.name}"


def missing_paths(page):
    """A page may leave out a path's first folders, as in `scheduler/core.py`."""
    for span in page.code_spans():
        is_path = span.startswith(tuple(f"{folder}/" for folder in FOLDERS)) or span.endswith((".py", ".md"))
        if not is_path or not re.fullmatch(r"[\w.*/-]+", span) or span in _MADE_BY_THE_READER:
            continue
        if not any(path.match(span) for path in repository_paths()):
            yield f"the path {span}, which does not exist"


def wrong_commands(page):
    """Those in the blocks that are not run, and in backquotes."""
    for block in page.blocks():
        if block.language in ("bash", "shell", "console", "py"):
            yield f"a {block.language} block, which no test runs; call it sh or python"
        elif block.runs and block.language == "sh" and block.needs_helm and block.needs_transom:
            yield "a block that needs both helm and Transom, which no test runs; split it"
        elif not block.runs and block.language == "python":
            ast.parse(block.text, str(page))
        elif not block.runs and block.language == "sh":
            yield from _check_script(block.text)
    for span in page.code_spans():
        if span.startswith(("transom ", "make ", "python -m ")):
            yield from _check_script(span, whole=False)


def _check_script(script, whole=True):
    for program, *words in _commands(script):
        match os.path.basename(program), words:
            case "transom", _:
                try:
                    app.parse_args(words, print_error=False, exit_on_error=False)
                except (CycloptsError, SetupError) as error:
                    if whole or not isinstance(error, MissingArgumentError):
                        yield f"transom {shlex.join(words)}: {error}"
            case "make", _:
                targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
                named = [word for word in words if re.fullmatch(r"\w[\w-]*", word)]
                yield from (f"make {word}: there is no such target" for word in named if word not in targets)
            case "python" | "python3", ["-m", module, *_] if not _is_module(module):
                yield f"python -m {module}: there is no such module"


def _commands(script):
    """The words of each simple command, without its variables, redirections and here-document."""
    script = re.sub(r"<<-?'?(\w+)'?(.*?\n)(?:.*\n)*?\1$", r"\2", script, flags=re.MULTILINE)
    script = script.replace("\\\n", " ").replace("\n", "\n\n")  # a comment swallows one newline
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split = " \t", True
    for is_separator, words in groupby(lexer, lambda word: bool(word) and not word.strip(_SEPARATORS)):
        words = dropwhile(re.compile(r"\w+=").match, words)
        if not is_separator and (
            command := list(takewhile(lambda word: not re.match(r"\d?[<>]", word), words))
        ):
            yield command


def _is_module(name):
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:
        return False
