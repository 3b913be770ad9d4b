"""Forwards connections from a loopback port on the host to the same port inside the cluster: its only ingress."""

import contextlib
import socket
import threading


def serve_forever(listener: socket.socket) -> None:
    """Forward each connection to `listener`, which stays in the host's network namespace, where it was opened."""
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_forward_connection, args=(client, listener.getsockname()), daemon=True).start()


def _forward_connection(client: socket.socket, address: tuple[str, int]) -> None:
    with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
        for peer in client, server:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        requests = threading.Thread(target=_copy_stream, args=(client, server), daemon=True)
        requests.start()
        _copy_stream(server, client)
        requests.join()


def _copy_stream(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)  # also unblocks the copy in the other direction
