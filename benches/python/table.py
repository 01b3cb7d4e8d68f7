#!/usr/bin/env python3
"""Time the Python package beside the Rust library, mpi4py and torch's Gloo, and print a table.

Run it with a Python that has accl_peer, mpi4py and torch, after `cargo build --release --bin accl`.
The contestants take turns, and a cell is the median of its runs, in microseconds.
"""

import argparse
import csv
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ACCL = Path(__file__).resolve().parents[2] / "target" / "release" / "accl"
SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "^tcp",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contestants", default="rust,python,mpi4py,torch-accl,torch-gloo")
    parser.add_argument("--ranks", default="2")
    parser.add_argument("--ops", default="allreduce,bcast,allgather,alltoall", help="torch runs only allreduce")
    parser.add_argument("--sizes", default="8,1024,65536,1048576", help="in bytes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget", default="30", help="milliseconds for each cell")
    parser.add_argument("--mpiexec", default="mpiexec", help="the launcher of mpi4py's library, with its options")
    return parser.parse_args()


def command(name: str, folder: str, args: argparse.Namespace) -> list[str]:
    """It writes times.csv in `folder`."""
    if name == "rust":
        sweep = ["--sizes", args.sizes, "--budget", f"{args.budget}ms", "--csv", f"{folder}/times.csv"]
        return [str(ACCL), "bench", args.ops, "-n", args.ranks, *sweep]
    rank = [sys.executable, str(Path(__file__).with_name("contestant.py")), name, args.ops, args.sizes, args.budget]
    if name == "mpi4py":
        return [*shlex.split(args.mpiexec), "-n", args.ranks, *rank, folder]
    return [str(ACCL), "run", "-n", args.ranks, "--", *rank, folder]


def main() -> None:
    args = parse_arguments()
    names = args.contestants.split(",")
    cells: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name in names * args.repeats:
        with tempfile.TemporaryDirectory() as folder:
            argv = command(name, folder, args)
            subprocess.run(argv, env=SETTINGS | os.environ, stdout=subprocess.DEVNULL, check=True, timeout=900)
            for row in csv.DictReader(Path(folder, "times.csv").read_text().splitlines()):
                cells[row["op"], row["bytes"]][name].append(float(row["median_us"]))
    print("| Call | Bytes |", " | ".join(names), "|\n| --- |" + " ---: |" * (len(names) + 1))
    for (op, size), runs in cells.items():
        figures = (f"{statistics.median(runs[name]):.2f}" if runs[name] else "" for name in names)
        print(f"| {op} | {size} |", " | ".join(figures), "|")


if __name__ == "__main__":
    main()
