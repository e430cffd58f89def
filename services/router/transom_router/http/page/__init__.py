"""The page at the router's root. It holds no data itself, and asks the API with its visitor's key."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/api.js": ("api.js", "text/javascript"),
    "/page/fleet.js": ("fleet.js", "text/javascript"),
    "/page/chat.js": ("chat.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_page(app: FastAPI) -> None:
    contents = {
        path: (files(__name__).joinpath(name).read_bytes(), kind) for path, (name, kind) in _FILES.items()
    }

    async def send_file(request: Request) -> Response:
        content, kind = contents[request.scope["path"]]
        return Response(content, headers=_HEADERS, media_type=kind)

    for path in contents:
        app.add_route(path, send_file)
