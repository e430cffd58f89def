"""What a log may hold."""

import json
import logging

from transom.serving.logs import configure_logging
from transom.settings.service import ServiceSettings


def test_a_routers_traceback_quotes_no_text(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging("router", ServiceSettings(log_format="json", log_level="debug"))
    assert not logging.getLogger("PIL.TiffImagePlugin").isEnabledFor(logging.INFO)
    logging.captureWarnings(False)
    prompt = "a private matter"
    logging.getLogger(__name__).error("failed", exc_info=ExceptionGroup("", [KeyError(prompt)]))
    exception = json.loads(capsys.readouterr().err)["exception"]
    assert "KeyError" in exception and prompt not in exception
