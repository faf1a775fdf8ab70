"""usage: proxy.py HOST PORT TARGET_PORT. Passes connections on from a loopback address, as a mesh's sidecar does."""

import contextlib
import socket
import sys
import threading


def pump(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


host, port, target_port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
server = socket.create_server((host, port))
while True:
    outer, _ = server.accept()
    try:
        inner = socket.create_connection((host, target_port), source_address=("127.0.0.6", 0))
    except OSError:
        outer.close()
        continue
    for pair in (outer, inner), (inner, outer):
        threading.Thread(target=pump, args=pair, daemon=True).start()
