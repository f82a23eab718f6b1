"""A TCP server that sends each client the newest message of each device, and waits for none of them.

pyigtl's own server takes one client at a time, queues old messages for it, and parses whatever it sends.
"""

import ipaddress
import socket
import socketserver
import threading
from contextlib import suppress
from typing import Any

from liver_completion_ros.errors import InputError
from liver_completion_ros.messages.igtl import Packets

_SEND_BUFFER_BYTES = 64 << 10  # What the kernel holds cannot be overtaken, and by default that grows to megabytes.
_DISCARD_BYTES = 1 << 20
_POLL_S = 0.1


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[socket.socket, Packets] = {}
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, socketserver.BaseRequestHandler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not a host's name")
            raise InputError(f"cannot listen on host {host!r}, port {port}: {cause}") from None
        threading.Thread(target=self.serve_forever, args=(_POLL_S,), daemon=True).start()

    @property
    def clients(self) -> int:
        return len(self._waiting)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def send(self, packets: Packets) -> None:
        """Each replaces its device's message that is still waiting, and keeps that one's place in the queue."""
        with self._changed:
            for waiting in self._waiting.values():
                waiting.update(packets)
            self._changed.notify_all()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        with self._changed:
            while self._waiting:
                with suppress(OSError):
                    self._waiting.popitem()[0].shutdown(socket.SHUT_RDWR)  # This also ends a blocked `sendall`.
            self._changed.notify_all()

    def process_request(self, client: Any, address: Any) -> None:
        with self._changed:  # Before its thread starts, so that `close` misses no client.
            self._waiting[client] = {}
        super().process_request(client, address)

    def finish_request(self, client: Any, _: Any) -> None:
        """On the client's own thread. One that stalls is kept: cut off, it would go on showing an old pose."""
        with suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            while packet := self._next(client):
                client.sendall(packet)
                # Unread input would block the sender. One read for each message bounds what a flood can cost.
                with suppress(BlockingIOError):
                    client.recv(_DISCARD_BYTES, socket.MSG_DONTWAIT)

    def shutdown_request(self, client: Any) -> None:
        with self._changed:
            self._waiting.pop(client, None)
        super().shutdown_request(client)

    def _next(self, client: socket.socket) -> bytes:
        """Empty once the server has closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting.get(client, True))
            waiting = self._waiting.get(client)
            return waiting.pop(next(iter(waiting))) if waiting else b""
