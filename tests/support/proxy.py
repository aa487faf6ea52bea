"""A TCP proxy on loopback that fails as networks do.

with Proxy(server_port) as proxy:      # point the client at proxy.port
    proxy.drop_reply(b"PUT ")          # the server does the next PUT; the client never hears
    proxy.hang()                       # bytes are held back, and delivered late by heal()
    proxy.partition()                  # connections are cut, and new ones are cut at once
    proxy.heal()
"""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.round_trips = 0
        """How often a server began to answer after its client had spoken."""
        self.dropped = 0
        """How many replies `drop_reply` has swallowed."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._links = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._partitioned = False
        self._marker = None
        self._skip = 0
        self._hang_at = None
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_reply(self, marker=b"", skip=0):
        """Delivers the next request that contains `marker`, then cuts the line as it is answered.

        The first `skip` such requests pass unharmed.
        """
        with self._lock:
            self._marker, self._skip = marker, skip

    def hang(self):
        self._flowing.clear()

    def hang_after(self, round_trips):
        """Hangs once `round_trips` has reached this count."""
        self._hang_at = round_trips

    def partition(self):
        with self._lock:
            self._partitioned = True
            links = list(self._links)
        for link in links:
            link.cut()

    def heal(self):
        with self._lock:
            self._partitioned, self._marker = False, None
        self._flowing.set()

    def close(self):
        self.partition()
        self._flowing.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server:
            link = _Link(client, server)
            with self._lock:
                if self._partitioned or server.connect_ex(("127.0.0.1", self.target_port)):
                    return
                self._links.add(link)
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self._pump, args=(link, server, client, self._reply), daemon=True
            )
            replies.start()
            self._pump(link, client, server, self._request)
            replies.join()
            with self._lock:
                self._links.discard(link)

    def _pump(self, link, source, sink, passes):
        try:
            while data := source.recv(1 << 18):
                self._flowing.wait()
                if not passes(link, data):
                    link.cut()
                    return
                sink.sendall(data)
            self._flowing.wait()
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            link.cut()

    def _request(self, link, data):
        with self._lock:
            link.asked = True
            if self._marker is not None and self._marker in data:
                if self._skip:
                    self._skip -= 1
                else:
                    link.doomed, self._marker = True, None
        return True

    def _reply(self, link, data):
        with self._lock:
            self.round_trips += link.asked
            self.dropped += link.doomed
            link.asked = False
            if self.round_trips == self._hang_at:
                self._hang_at = None
                self.hang()
            return not link.doomed


class _Link:
    def __init__(self, *ends):
        self.ends = ends
        self.asked = self.doomed = False

    def cut(self):
        for end in self.ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
