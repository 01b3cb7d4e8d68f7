"""Finds the other ranks of a torch job."""

import json
import os
import socket

import torch.distributed as dist

from .. import Cluster, Communicator, ConfigError, init


def join(store: dist.Store, rank: int, size: int, timeout: float) -> Communicator:
    """Join the cluster in `ACCL_CLUSTER`, or else one of the addresses that the ranks put in `store`."""
    if os.environ.get("ACCL_CLUSTER"):
        cluster = Cluster.from_env()
        if len(cluster.ranks) != size:
            raise ConfigError(f"ACCL_CLUSTER has {len(cluster.ranks)} ranks, but torch's group has {size}")
        return init(cluster, rank)
    # torchrun's store outlives a process group, and still holds the addresses of the last one.
    attempt = f"accl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    prefix = f"{attempt}/{store.add(f'{attempt}/joined/{rank}', 1)}"
    host, (_, _, port) = _own_host(), Cluster.local(1).ranks[0]
    store.set(f"{prefix}/{rank}", f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    addresses = (store.get(f"{prefix}/{other}").decode() for other in range(size))
    text = "".join(f'[[rank]]\nkind = "cpu"\naddress = {json.dumps(address)}\n' for address in addresses)
    return init(Cluster.parse(text, transport="auto", timeout=timeout), rank)


def _own_host() -> str:
    """Loopback for a job on one host, and otherwise the address from which this host reaches the master."""
    master = os.environ.get("MASTER_ADDR")
    if not master or os.environ.get("GROUP_WORLD_SIZE") == "1":
        return "127.0.0.1"
    family, kind, _, _, address = min(socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as route:
        # This only picks a route: it sends nothing.
        route.connect(address)
        return str(route.getsockname()[0])
