"""Pairs engines for disaggregated prefill: listens or connects, and checks that the two are compatible."""

import atexit
import contextlib
import logging
import re
import secrets
import socket
import threading
import time
from typing import Any

from mirjax.disagg.carriers import Carrier, Direct, Transfer
from mirjax.disagg.decode import DecodeSide
from mirjax.disagg.link import Link
from mirjax.disagg.prefill import PrefillSide
from mirjax.engine.loop import Loop
from mirjax.engine.loras import Loras
from mirjax.fingerprint import fingerprint_code
from mirjax.runtime import kv_transfer
from mirjax.scheduler import Phase
from mirjax.scheduler.commands import Command
from mirjax.scheduler.replicas import Transition
from mirjax.types.errors import InvalidArgumentError, PeerError
from mirjax.types.request import Role
from mirjax.types.values import is_integer

logger = logging.getLogger("mirjax")
PROTOCOL_VERSION = 5
_GREETING_S, _RETRY_S = 30.0, 0.5
_MOST_UNAUTHENTICATED = 64
_HOST = r"[\w.:%-]*"
_ADDRESS = re.compile(rf"(?P<where>\[?(?P<host>{_HOST})\]?:(?P<port>[0-9]{{1,5}}))/(?P<secret>[0-9a-zA-Z]+)")
_DIFFERENCES = {
    "version": "releases of mirjax; install one release on both",
    "layout": "page layouts; give both the same dtype, kv_cache_dtype, page_size, max_model_len and speculation",
    "processor": (
        "logits processors; the prefill side samples the first token, so give both the same code, reading the same "
        "values, on the same minor version of Python"
    ),
    "hooks": "hooks; give both the same code, reading the same values, on the same minor version of Python",
    "fingerprint": "weights; load the same checkpoint in the same dtype on both",
}


class Pairs:
    """An engine's links to other engines. A request goes to the prefill side with the fewest of this engine's.

    Attributes:
        role: The role of new requests: `DECODE` while another engine can prefill them.
    """

    def __init__(self, loop: Loop, loras: Loras) -> None:
        self._loras = loras
        self._loop, self._core = loop, loop.core
        self._prefillers: list[DecodeSide] = []
        self._links: list[Link] = []
        self._servers: list[socket.socket] = []
        self._unauthenticated: list[Link] = []  # Connections that have yet to prove the secret, oldest first.
        self._lock = threading.Lock()
        self.role = Role.WHOLE

    def listen(self, host: str, port: int) -> str:
        """Listens, and returns `host:port/secret` with a new secret.

        No error or log may show text that could hold it.
        """
        self._require_pairable()
        if not isinstance(host, str) or not re.fullmatch(_HOST, host):
            raise InvalidArgumentError("listen takes a host's name or IP address alone, such as '127.0.0.1'")
        if not (is_integer(port) and 0 <= port < 2**16):
            raise InvalidArgumentError(f"listen takes a port from 0 to 65535, not {port!r:.20}")
        try:
            server = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise PeerError(f"cannot listen on {host}:{port} ({error}); use a free port of this machine") from error
        self._servers.append(server)
        secret = secrets.token_hex(16)
        threading.Thread(target=self._accept, args=(server, secret), name="mirjax-listener", daemon=True).start()
        host, port = server.getsockname()[:2]
        return f"[{host}]:{port}/{secret}" if ":" in host else f"{host}:{port}/{secret}"

    def connect(self, other: "Pairs | str") -> None:
        self._require_pairable()
        link, carrier, theirs = self._connect_in_process(other) if isinstance(other, Pairs) else self._dial(other)
        side = DecodeSide(self._core, link, carrier, alike=self._facts()["split"] == theirs["split"])
        with self._core.locks.edit():
            self._prefillers = [*(known for known in self._prefillers if not known.link.lost), side]
            self.role = Role.DECODE
            self._core.unsubscribe(self._observe)
            self._core.subscribe(self._observe)

    def close(self) -> None:
        atexit.unregister(self.close)
        servers, self._servers = self._servers, []
        for server in servers:
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            server.close()
        with self._lock:
            links, self._links = self._links, []
        for link in links:
            link.close()

    def _observe(self, command: Command, transition: Transition) -> None:
        for state, _ in transition.events.milestones:
            if state.phase is Phase.RECEIVING:
                side = min(self._prefillers, key=lambda side: (bool(side.link.lost), len(side.replies)))
                side.fetch(state)
                if side.link.lost:
                    self.role = Role.WHOLE

    def _connect_in_process(self, other: "Pairs") -> tuple[Link, Carrier, dict[str, Any]]:
        if other is self:
            raise InvalidArgumentError("an engine cannot pair with itself; make another for the prefill")
        other._require_pairable()
        _require_compatible(self._facts(), other._facts())
        here, there = (side._core.runner.parts[0].placement for side in (self, other))
        if here.platform != "cpu" and len(set(here.devices) & set(there.devices)) > 1:
            raise InvalidArgumentError(
                "the two engines share devices, where their collectives could deadlock; give each a mesh of its own"
            )
        (ours, theirs), carrier = socket.socketpair(), Direct()
        PrefillSide(other._loop, other._loras, other._link(theirs), carrier)
        return self._link(ours), carrier, other._facts()

    def _dial(self, address: Any) -> tuple[Link, Carrier, dict[str, Any]]:
        found = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
        if found is None or not found["host"] or int(found["port"]) >= 2**16:
            raise InvalidArgumentError(
                "pair takes an LLM, or the whole address that listen returned, as a string 'host:port/secret'; "
                f"this {type(address).__name__} is neither, and is not shown in case it holds the secret"
            )
        try:
            link = self._link(socket.create_connection((found["host"], int(found["port"])), _GREETING_S))
        except (OSError, UnicodeError) as error:
            raise PeerError(f"no engine answers at {found['where']} ({error}); call listen there first") from error
        try:
            link.authenticate(found["secret"], listening=False)
            link.greet(ours := self._facts())
            _require_compatible(ours, theirs := link.greeting(_GREETING_S))
            carrier = self._transfer(link, ours, theirs)
            carrier.connect(theirs["carrier"])
        except BaseException:
            link.close()
            raise
        return link, carrier, theirs

    def _accept(self, server: socket.socket, secret: str) -> None:
        while self._servers:
            try:
                link = self._link(server.accept()[0])
                self._track_unauthenticated(link)
                link.spawn(self._handshake, link, secret)
            except OSError as error:
                if self._servers:
                    logger.warning("a connection could not be accepted: %s", error)
                    time.sleep(_RETRY_S)

    def _track_unauthenticated(self, link: Link) -> None:
        """Tracks an unauthenticated connection, and drops the oldest if there are too many.

        Silent connections then neither exhaust the threads nor keep a real engine out.
        """
        with self._lock:
            self._unauthenticated.append(link)
            for oldest in self._unauthenticated[:-_MOST_UNAUTHENTICATED]:
                oldest.end(f"{_MOST_UNAUTHENTICATED} later connections were waiting to prove the secret")

    def _handshake(self, link: Link, secret: str) -> None:
        """Authenticates and greets a decode side. An incompatible one is greeted too, so it can name the difference."""
        try:
            try:
                link.authenticate(secret, listening=True)
            finally:
                with self._lock:
                    self._unauthenticated.remove(link)
            ours, theirs = self._facts(), link.greeting(_GREETING_S)
            try:
                _require_compatible(ours, theirs)
                carrier = self._transfer(link, ours, theirs)
                ours["carrier"] = carrier.address
            finally:
                link.greet(ours)
            PrefillSide(self._loop, self._loras, link, carrier)
        except Exception as error:
            logger.warning("a connection was refused: %s", error)
            link.end(str(error))

    def _link(self, channel: socket.socket) -> Link:
        with self._lock:
            if not self._links:
                atexit.register(self.close)  # A process that ends while a thread is inside XLA aborts.
            ended = [link for link in self._links if link.lost]
            self._links = [*(link for link in self._links if link not in ended), new := Link(channel)]
        for link in ended:
            link.close()
        return new

    def _transfer(self, link: Link, ours: dict[str, Any], theirs: dict[str, Any]) -> Transfer:
        device = self._core.runner.parts[0].placement.device
        return Transfer(device, link.local_host, alike=ours["split"] == theirs["split"])

    def _facts(self) -> dict[str, Any]:
        parts = self._core.runner.parts
        split, fingerprint = parts[0].placement.split, self._core.replicas.fingerprint
        facts: dict[str, Any] = {
            "layout": kv_transfer.layout(parts),
            "fingerprint": fingerprint,
            "split": (split.devices, split.tensor),
        }
        processor = self._core.config.logits_processor
        facts["processor"] = None if processor is None else fingerprint_code(processor).label
        facts["hooks"] = {key: fingerprint_code(code).label for key, code in (self._core.config.hooks or {}).items()}
        return {"version": PROTOCOL_VERSION, **facts}

    def _require_pairable(self) -> None:
        self._core.require_open()
        if not self._core.intake.alone:
            raise InvalidArgumentError("an engine that spans processes cannot pair; give each side one host's devices")
        if not self._core.runner.parts[0].movers:
            raise InvalidArgumentError("an encoder generates nothing, so it has nothing to hand over; use replicas")


def _require_compatible(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for name, problem in _DIFFERENCES.items():
        if ours[name] != theirs.get(name):
            shown = f" (here {ours[name]}, and there {theirs.get(name)})" if name == "layout" else ""
            raise PeerError(f"the engines cannot pair, as they have different {problem}{shown}")
