#!/usr/bin/env python3
"""Time ranks in separate network namespaces, and set the cost model's figures beside theirs.

Each rank gets a namespace on one bridge, whose links can be slowed to a given rate. All of them end
with this program. It needs `ip`, `tc`, `unshare`, `nsenter`, and root or user namespaces.
"""

from __future__ import annotations

import argparse
import csv
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from compare import ROOT, numbers
from report import size_name, table

ACCL = ROOT / "target" / "release" / "accl"
CHAIN_CHUNK = 128 * 1024
# At MTU 9000 a frame of 9014 bytes carries 8948.
PAYLOAD_SHARE = 8948 / 9014

Holder = subprocess.Popen[bytes]


class Costs(NamedTuple):
    """Microseconds for an empty message, and for a byte on the wire and in a core that sends or receives it."""

    message: float
    wire: float
    core: float


def model(op: str, algorithm: str, ranks: int, size: int, costs: Costs) -> float:
    """Microseconds for a call with one rank on each host."""
    levels = math.ceil(math.log2(ranks))
    halves = 2 if op == "allreduce" else 1
    if algorithm == "chain":
        steps, sent = ranks - 1, float(size + (ranks - 2) * CHAIN_CHUNK)
    elif algorithm.startswith("tree"):
        steps, sent = halves * levels, halves * levels * size
    elif op == "allreduce" and algorithm != "ring":
        steps = levels + (ranks != 1 << levels)
        sent = steps * size
    else:
        steps = {"ring": halves * (ranks - 1), "direct": 1}.get(algorithm, levels)
        sent = halves * size * (ranks - 1) / ranks
    # Except in a tree, a rank's one thread sends and receives at the same time.
    directions = 1 if algorithm.startswith("tree") else 2
    return steps * costs.message + sent * max(costs.wire, directions * costs.core)


def run(command: str, holder: Holder | None = None) -> None:
    subprocess.run([*(enter(holder) if holder else []), *command.split()], check=True)


def host(rank: int, gbits: float | None) -> Holder:
    """A process that holds a namespace on the bridge until its input ends."""
    argv = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout and holder.stdout.readline()
    port = f"port{rank}"
    run(f"ip link add {port} mtu 9000 type veth peer name eth0 mtu 9000 netns {holder.pid}")
    run(f"ip link set {port} master switch up")
    run(f"ip address add 192.0.2.{rank + 1}/24 dev eth0", holder)
    run("ip link set eth0 up", holder)
    for place, device in [(None, port), (holder, "eth0")] if gbits else []:
        run(f"tc qdisc add dev {device} root tbf rate {gbits}gbit burst 32k limit 32m", place)
    return holder


def enter(holder: Holder) -> list[str]:
    return ["nsenter", "--net", "--target", str(holder.pid)]


def bench(hosts: list[Holder], ops: str, sizes: str) -> list[dict[str, str]]:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        cluster, results = Path(folder, "cluster.toml"), Path(folder, "results.csv")
        entries = (f'[[rank]]\nkind = "cpu"\naddress = "192.0.2.{rank + 1}:5500"\n' for rank in range(len(hosts)))
        cluster.write_text('transport = "tcp"\ntimeout = "30s"\n' + "".join(entries))
        argv = [str(ACCL), "bench", ops, "--sizes", sizes, "--cluster", str(cluster), "--csv", str(results)]
        ranks = [
            subprocess.Popen(
                [*enter(holder), "taskset", "-c", str(cores[rank % len(cores)]), *argv, "--rank", str(rank)],
                stdout=subprocess.DEVNULL,
            )
            for rank, holder in enumerate(hosts)
        ]
        if sum(rank.wait() != 0 for rank in ranks):
            sys.exit("a rank failed")
        return list(csv.DictReader(results.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=numbers, default=[2])
    parser.add_argument("--ops", default="allreduce,bcast,allgather,reduce_scatter,alltoall")
    parser.add_argument("--sizes", default="100,20000,3000000", help="in bytes")
    parser.add_argument("--gbits", type=float, help="each link's rate; without it, ping-pong measures the rate")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        subprocess.run(["cargo", "build", "--release", "--locked", "--quiet"], cwd=ROOT, check=True)
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
    run("ip link add switch mtu 9000 up type bridge")
    hosts = [host(rank, args.gbits) for rank in range(max(args.ranks))]
    latency, large = (float(row["median_us"]) for row in bench(hosts[:2], "pingpong", "8,1M"))
    per_byte = 8e-3 / args.gbits / PAYLOAD_SHARE if args.gbits else (large - latency) / (1 << 20)
    costs = Costs(latency, per_byte, 0) if args.gbits else Costs(latency, 0, per_byte)
    print(f"A message takes {latency:.1f} us, and a link carries {8e-3 / per_byte:.1f} Gb/s.\n")
    rows = [["Call", "Ranks", "Size", "Algorithm", "Measured, us", "Model, us", "Measured over model"]]
    for ranks in args.ranks:
        for row in bench(hosts[:ranks], args.ops, args.sizes):
            op, algorithm, size, measured = row["op"], row["algorithm"], int(row["bytes"]), float(row["median_us"])
            expected = model(op, algorithm, ranks, size, costs)
            figures = [f"{measured:.1f}", f"{expected:.1f}", f"{measured / expected:.2f}"]
            rows.append([op, str(ranks), size_name(size), algorithm, *figures])
    print(table(rows))


if __name__ == "__main__":
    main()
