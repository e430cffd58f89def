"""Moves /metrics to a port of its own, so that the API's port can face outside."""

import socket

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from transom.serving import http


async def serve_metrics_apart(
    api: FastAPI, bound: socket.socket, registry: CollectorRegistry, unready: http.Probe
) -> None:
    """It has the probes too, and unlike the API's port it listens throughout a drain."""
    api.router.routes = [route for route in api.routes if getattr(route, "path", None) != "/metrics"]
    app = http.create_app("Transom", registry, unhealthy=lambda: None, unready=unready)
    await http.Server(app).serve([bound])
