"""Who may reach the server: anyone with its key or, if it has none, programs on this machine but not web pages."""

import os
import re
import socket
from collections.abc import Mapping
from hmac import compare_digest
from ipaddress import ip_address

from bitmtp.errors import BitMTPError
from bitmtp.server.protocol import ApiError

KEY_VARIABLE = "BITMTP_API_KEY"
STALL_SECONDS = 60  # for a client to send its body, or to read some of a reply that is waiting
LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def reserve_port(host: str, port: int, has_key: bool) -> socket.socket:
    """Bound but not listening, so that a port in use is found before the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not has_key and not ip_address(address[0]).is_loopback:
            raise BitMTPError(f"host={host} would let other machines in, so set a key in {KEY_VARIABLE}")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # a restart's old connections linger
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise BitMTPError(f"cannot listen on host={host} port={port}: {error}") from None
    return listener


def listen(listener: socket.socket) -> str:
    """Returns the URL."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    listener.listen()
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def require_key(headers: Mapping[str, str], key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not compare_digest(given.strip().encode("latin-1"), os.fsencode(key)):
        message = "send the server's key as 'Authorization: Bearer KEY'"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def refuse_web_pages(method: str, headers: Mapping[str, str]) -> None:
    """Any page can make a browser post a form to loopback, or point its own host name there."""
    host = headers.get("host", "")
    if not LOOPBACK_HOST.fullmatch(host):
        raise ApiError(403, f"without {KEY_VARIABLE}, the Host header must be localhost or a loopback address")
    if headers.get("origin") not in (None, f"http://{host}"):
        raise ApiError(403, f"without {KEY_VARIABLE}, requests from another Origin are refused")
    if method == "POST" and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Content-Type must be application/json")
