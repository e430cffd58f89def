"""One line per event, on standard error, naming the service. No event holds a prompt or an answer."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

from transom.settings.service import ServiceSettings

_requests = logging.getLogger("transom.requests")


class _TextFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s {service:<7} %(levelname)-7s %(message)s", "%H:%M:%S")
        self._service = service

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return super().formatMessage(record) + "".join(f" {k}={json.dumps(v)}" for k, v in fields.items())

    def formatException(self, ei: Any) -> str:
        if self._service != "router":
            return super().formatException(ei)
        return _without_messages(ei[1])  # it holds users' text, which an exception may quote


class _JsonFormatter(_TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            event["exception"] = self.formatException(record.exc_info)
        return json.dumps(event)


def _without_messages(error: BaseException) -> str:
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    own = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    return "\n".join([own, *map(_without_messages, inner)])


def configure_logging(service: str, settings: ServiceSettings) -> None:
    as_json, handler = settings.log_format == "json", logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(service) if as_json else _TextFormatter(service))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries' lesser messages can hold URLs and the metadata of users' files.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("transom", "transom_router", "transom_encoder", "transom_cli"):
        logging.getLogger(package).setLevel(level)
    if not as_json and settings.log_level == "info":
        _requests.setLevel(logging.WARNING)  # they would flood a terminal


def log_request(name: str, event: str, *, level: int = logging.INFO, **fields: object) -> None:
    """`name` is a request's id, or the name of one of its sequences, which adds a dash and a number."""
    _requests.log(level, event, extra={"fields": {"request_id": name.partition("-")[0], **fields}})
