"""One line per event, on standard error, naming the service."""

import logging


def configure_logging(service: str, level: str) -> None:
    layout = f"%(asctime)s {service:<7} %(levelname)-7s %(message)s"
    logging.basicConfig(level=level.upper(), format=layout, datefmt="%H:%M:%S", force=True)
    for chatty in ("httpx", "httpx2", "httpcore", "httpcore2", "uvicorn", "huggingface_hub"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
