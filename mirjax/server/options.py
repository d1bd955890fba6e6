"""A server's settings, and the socket that they describe."""

import dataclasses
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from typing import Any, TypeVar

from mirjax.types.checks import Check, Integer, Number, Satisfies
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.fields import Declaration, NamedFields, check_fields, declarations, document_fields

T = TypeVar("T")
KEY_VARIABLE = "MIRJAX_API_KEY"
_TEXT = Satisfies(lambda value: isinstance(value, str) and value != "", "a string that is not empty")


def _option(default: T, check: Check, help: str, *, repr: bool = True) -> T:
    return Declaration(default, check, help).as_field(repr=repr)


def _key(name: str, value: Any) -> str:
    """Unlike other checks, it keeps the value out of its error."""
    if not isinstance(value, str) or not re.fullmatch("[!-~]+", value):
        raise InvalidArgumentError(f"{name} must be printable ASCII with no spaces, and not empty")
    return value


@document_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions(NamedFields):
    """Where a server listens, who may call it, and its limits."""

    FIELD = "server option"

    host: str = _option("127.0.0.1", _TEXT, "The address to listen on. Any but loopback needs an API key.")
    port: int = _option(8000, Integer(0, 65535), "The port to listen on. 0 takes a free one.")
    api_key: str | None = _option(
        None, _key, f"The bearer token that clients must send. By default it is ${KEY_VARIABLE}, if set.", repr=False
    )
    name: str | None = _option(None, _TEXT, "The model's name for clients. By default it is its hub id or its folder.")
    max_body_bytes: int = _option(16 * 2**20, Integer(1), "A larger request body gets 413.")
    max_requests: int = _option(1024, Integer(1), "The most requests in progress. One more gets 429.")
    client_timeout_s: float = _option(
        60.0, Number(0, above=True), "A client that takes this long to send its body, or to read on, is dropped."
    )
    shutdown_timeout_s: float = _option(30.0, Number(0), "How long requests in progress may go on at shutdown.")

    def __post_init__(self) -> None:
        if self.api_key is None and os.environ.get(KEY_VARIABLE):
            object.__setattr__(self, "api_key", os.environ[KEY_VARIABLE])
        check_fields(self, OPTION_FIELDS)

    def bind(self) -> socket.socket:
        """A socket that is bound but does not yet listen. Raises if it would face a network with no API key."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        except (OSError, UnicodeError) as error:
            raise InvalidArgumentError(f"the host {self.host!r:.80} is unknown ({error}); give an address") from error
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if self.api_key is None and not is_loopback(str(address[0])):
            raise InvalidArgumentError(
                f"other machines can reach {self.host}, so it needs an API key; give api_key or set {KEY_VARIABLE}, "
                "or listen on 127.0.0.1"
            )
        # asyncio turns off Nagle's algorithm, which would delay streams, only if the socket names its protocol.
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError as error:
            listener.close()
            raise MirjaxError(
                f"cannot listen on port {self.port} of {self.host} ({error.strerror}); give another, or 0 for any port"
            ) from error
        return listener


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


OPTION_FIELDS: Mapping[str, Declaration] = declarations(ServerOptions)
