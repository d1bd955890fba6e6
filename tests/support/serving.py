"""Clients for a server that a test has started on loopback."""

import contextlib
import http.client
import json
import socket
import subprocess
import urllib.parse

from prometheus_client.parser import text_string_to_metric_families

JSON = {"Content-Type": "application/json"}


def address(server):
    url = urllib.parse.urlsplit(server if isinstance(server, str) else server.url)
    return url.hostname, url.port


def ask(server, path, body=None, headers=JSON, method=None):
    """The status, the parsed body and the headers of one request. A body of bytes is sent as it is."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    with contextlib.closing(http.client.HTTPConnection(*address(server), timeout=120)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, json.loads(text) if is_json else text, response.headers


def raw_request(path, body, length=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
    return f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data


def begin(server, path, body, length=None):
    """Sends a request, and returns its socket unread. Its small buffer soon fills."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(120)
    connection.connect(address(server))
    connection.sendall(raw_request(path, body, length))
    return connection


def finish(connection):
    """The status and the text of the response on a socket from `begin`."""
    with connection, contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read().decode()


def events_of(text):
    """The values of a stream, which must end as the protocol says."""
    *lines, last = text.split("\n\n")[:-1]
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def metrics(server):
    """Each sample's value, by its name and the values of its labels."""
    families = text_string_to_metric_families(ask(server, "/metrics")[1])
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def in_progress(server):
    return metrics(server)["mirjax_http_requests_in_progress",]


@contextlib.contextmanager
def serve_command(*command, **options):
    """Runs `mirjax serve` on a free port, and gives its process and its URL."""
    with subprocess.Popen([*command, "--port=0"], stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            lines = [process.stderr.readline()]
            while lines[-1] and not lines[-1].startswith("mirjax: serving"):
                lines.append(process.stderr.readline())
            assert lines[-1], "".join(lines)
            yield process, lines[-1].split()[-1]
        finally:
            process.kill()
