"""Ranks as threads, and a mock FPGA that is a socket."""

import contextlib
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import accl_peer
from accl_peer import Cluster


def on_ranks(size, body):
    """What `body(world)` returns on each rank. Threads can be ranks only because waits release the GIL."""
    cluster = Cluster.local(size, timeout=60)

    def run(rank):
        with accl_peer.init(cluster, rank) as world:
            return body(world)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def cluster_with_fpga():
    cpu, fpga = (port for _, _, port in Cluster.local(2).ranks)
    return Cluster.parse(f"""
        transport = "tcp"
        timeout = "60s"
        linger = "0s"
        rank = [{{ kind = "cpu", address = "127.0.0.1:{cpu}" }}, {{ kind = "fpga", address = "127.0.0.1:{fpga}" }}]
    """)


class Fpga:
    """Rank 1's end of the link."""

    def __init__(self, link):
        link.settimeout(60)
        self.link, self.reader, self.sent = link, link.makefile("rb"), 0

    def receive(self):
        (length,) = struct.unpack_from("<I", self.reader.read(64))
        return self.reader.read(length)

    def send(self, payload):
        self.link.sendall(struct.pack("<4I48x", len(payload), accl_peer.TAG_ANY, 1, self.sent) + payload)
        self.sent += 1


@contextlib.contextmanager
def beside_fpga():
    cluster = cluster_with_fpga()
    with (
        socket.create_server(cluster.ranks[1][1:]) as server,
        accl_peer.init(cluster, 0) as world,
        server.accept()[0] as link,
    ):
        yield world, Fpga(link)
