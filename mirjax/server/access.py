"""Who may call the server: no web page, and with an API key only those who have it."""

import hmac
import re

from starlette.datastructures import Headers

from mirjax.server.errors import ApiError
from mirjax.server.options import ServerOptions, is_loopback

_HOST = re.compile(r"(?:\[(?P<address>[^\]]*)\]|(?P<name>[^:]*))(?::\d*)?")


def require_access(options: ServerOptions, method: str, path: str, headers: Headers) -> None:
    """Raises unless the request's headers show that it may be answered."""
    # A browser adds these to what a page sends, and the page cannot remove them. A typed address has the site `none`.
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise ApiError(403, "a web page cannot call this server; call it from a program", code="browser_request")
    if options.api_key is None:
        # A page can point its own domain at 127.0.0.1, and the browser then takes this server for the page's own.
        if not _names_this_machine(headers.get("host", ""), options.host):
            message = "without an API key, the server answers only as localhost; call it so, or give it an api_key"
            raise ApiError(403, message, code="unknown_host")
    elif path != "/health" and not _has_key(headers, options.api_key):
        message = "the API key is missing or wrong; send the server's as Authorization: Bearer KEY"
        raise ApiError(401, message, code="invalid_api_key")
    # A page's form can post any other type without the browser asking first.
    if method == "POST" and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON; send Content-Type: application/json")


def _names_this_machine(header: str, bound: str) -> bool:
    if (match := _HOST.fullmatch(header.lower())) is None:
        return False
    host = match["address"] or match["name"] or ""
    return is_loopback(host) or host == bound.lower()


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
