"""The commands and their flags. Each command imports only its own service."""

import sys
from importlib.metadata import version
from typing import Annotated

import uvloop
from cyclopts import App, Parameter
from cyclopts.config import Env

from transom.engine.config import EngineConfig
from transom.errors import SETUP_EXIT_STATUS, SetupError
from transom.serving.logs import configure_logging
from transom.serving.settings import ServiceSettings
from transom_router.settings import RouterSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = App(
    name="transom",
    help="An inference server for hybrid sliding-window models. Every flag is also a TRANSOM_* variable.",
    version=lambda: version("transom"),
    config=Env("TRANSOM_", command=False),
    default_parameter=Parameter(negative=()),
)

Model = Annotated[str, Parameter(help="A Hugging Face name or a folder.")]
Service = Annotated[ServiceSettings, Parameter(name="*", group="Service")]
Engine = Annotated[EngineConfig, Parameter(name="*", group="Engine")]
Router = Annotated[RouterSettings, Parameter(name="*", group="Router")]
_SERVICE, _ENGINE, _ROUTER = ServiceSettings(), EngineConfig(), RouterSettings()


@app.command
def serve(
    model: Model = DEFAULT_MODEL,
    *,
    prefill: int = 1,
    decode: int = 1,
    service: Service = _SERVICE,
    engine: Engine = _ENGINE,
    router: Router = _ROUTER,
) -> int:
    """Run a router and its workers as local processes, and restart any that die.

    Parameters
    ----------
    prefill
        Prefill workers.
    decode
        Decode workers.
    """
    from transom_cli.supervisor import supervise

    configure_logging("serve", service.log_level)
    return supervise(model, {"prefill": prefill, "decode": decode}, service, engine, router)


@app.command
def router(
    model: Model = DEFAULT_MODEL,
    *,
    prefill_url: list[str],
    decode_url: list[str],
    service: Service = _SERVICE,
    router: Router = _ROUTER,
) -> int:
    """Run a router, the public API.

    Parameters
    ----------
    prefill_url
        A prefill worker's URL, as both the router and the decoders reach it. Repeat it for more.
    decode_url
        A decode worker's URL. Repeat it for more.
    """
    from transom_router.service import run

    configure_logging("router", service.log_level)
    return uvloop.run(run(model, service, router, prefill_url, decode_url))


@app.command
def prefill(model: Model = DEFAULT_MODEL, *, service: Service = _SERVICE, engine: Engine = _ENGINE) -> int:
    """Run a prefill worker."""
    from transom_prefill.front import run

    configure_logging("prefill", service.log_level)
    return uvloop.run(run(model, service, engine))


@app.command
def decode(model: Model = DEFAULT_MODEL, *, service: Service = _SERVICE, engine: Engine = _ENGINE) -> int:
    """Run a decode worker."""
    from transom_decode.front import run

    configure_logging("decode", service.log_level)
    return uvloop.run(run(model, service, engine))


@app.command
def chat(
    message: str | None = None,
    *,
    url: str | None = None,
    port: int = 8000,
    api_key: str | None = None,
    system: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
) -> int:
    """Talk to a running server.

    Parameters
    ----------
    message
        Ask this and exit. Without it, each line of input is a turn.
    url
        The server, if it is not on this machine.
    port
        The server's port on this machine.
    api_key
        The server's key, if it has one.
    system
        A system message.
    temperature
        0 is greedy. By default, the model's own.
    max_tokens
        The longest answer.
    """
    from transom_cli.chat import converse

    options = {"temperature": temperature, "max_tokens": max_tokens}
    return converse(url or f"http://127.0.0.1:{port}", api_key, system, message, options)


def main() -> None:
    try:
        app()
    except SetupError as error:
        print(f"transom: {error}", file=sys.stderr)
        sys.exit(SETUP_EXIT_STATUS)
