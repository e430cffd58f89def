"""The OpenAPI document. Routes read their own bodies, within limits, so FastAPI cannot derive it."""

from collections.abc import Mapping
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from transom_router.request.base import Body, Json

_RESPONSES = {
    "200": {"description": "The answer, or with `stream` its server-sent events"},
    "4XX": {"description": "The request is refused"},
    "503": {"description": "No worker can serve it now"},
}


def describe(posts: Mapping[str, type[Body]], gets: list[str]) -> Json:
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in posts.values()], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {path: {"get": {"responses": _RESPONSES}} for path in gets}
    for path, kind in posts.items():
        body = {"required": True, "content": {"application/json": {"schema": references[kind, "validation"]}}}
        paths[path] = {"post": {"requestBody": body, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Transom", "version": version("transom")},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }
