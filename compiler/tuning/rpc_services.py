"""Running TVM's RPC tracker and server. They execute whatever they are sent, so they listen on loopback by default."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from opsetc.errors import Error, file_errors

LOOPBACK = "127.0.0.1"
TRACKER_PORT = 9190
SERVER_PORTS = (9091, 9190)  # a server that is given none takes the first free one
DEFAULT_KEY = "opsetc"

_logger = logging.getLogger("opsetc")


def require_extra() -> None:
    if missing := [name for name in ("tornado", "psutil", "cloudpickle") if not find_spec(name)]:
        raise Error(f"RPC needs {', '.join(missing)}, which come with opsetc's extra: pip install '.[rpc]'")


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = str(text).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise Error(f"a tracker's address is HOST:PORT, such as {LOOPBACK}:{TRACKER_PORT}, not {text!r}")
    return host.strip("[]"), int(port)


def check_key(key: str) -> None:
    if not (isinstance(key, str) and key.split() == [key] and key.isascii() and ":" not in key):
        raise Error(f"a key is one ASCII word with no colon, not {key!r}")


def run_tracker(host: str, port: int) -> None:
    """Until the process is ended."""
    require_extra()
    from tvm.rpc.tracker import PopenTrackerServerState

    with _listening(host, port):
        tracker = PopenTrackerServerState(host, port, port + 1, silent=True)
    _logger.info("the tracker listens on %s:%d", host, port)
    tracker.thread.join()


def run_server(tracker: str, key: str, host: str, port: int | None) -> None:
    """Until the process is ended. It starts TVM's server again if a broken connection or a lost tracker stops that."""
    require_extra()
    check_key(key)
    address, ports = parse_address(tracker), (port, port + 1) if port else SERVER_PORTS
    from tvm.rpc.server import PopenRPCServerState

    threading.excepthook = lambda failure: _logger.warning("starting again: %s", failure.exc_value)
    while True:
        with _listening(host, ports[0]):
            server = PopenRPCServerState(host, *ports, tracker_addr=address, key=key, silent=True)
        _logger.info("the server listens on %s:%d, as %r for the tracker at %s", host, server.port, key, tracker)
        server.thread.join()
        server.sock.close()
        ports = server.port, server.port + 1  # a tunnel may lead to it
        time.sleep(1)


@contextmanager
def _listening(host: str, port: int) -> Iterator[None]:
    try:
        with file_errors(f"{host}:{port}", "listen"):
            yield
    except ValueError:
        raise Error(f"{host}:{port}: cannot listen: the port is in use") from None
    if host not in (LOOPBACK, "localhost", "::1"):
        _logger.warning("warning: whoever can reach %s can run any code on the devices", host)
