"""The chat page at `/ui`, whose files are in the folder `ui`."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

# Not left to `mimetypes`, which takes them from the system. A browser refuses a mistyped script.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # No string can be made into markup, even by mistake.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_page(path: str) -> bool:
    return path == "/ui" or path.startswith("/ui/")


def add_page_routes(app: FastAPI) -> None:
    contents = {
        file.name: (file.read_bytes(), media_type)
        for file in (files("colibri_py.server") / "ui").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @app.api_route("/ui/{name}", methods=["GET", "HEAD"])
    async def show_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        content, media_type = contents[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @app.api_route("/ui", methods=["GET", "HEAD"])
    async def show_page() -> Response:
        return await show_file("index.html")
