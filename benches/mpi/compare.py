#!/usr/bin/env python3
"""Time accl-peer beside the MPI libraries on this host, and print the ratios.

It installs the libraries under target/mpi, builds both sides, and runs them in turn, several times
over. A cell's figure is the median of its runs, and its ratio is the best peer's figure over ours.
"""

from __future__ import annotations

import argparse
import csv
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import report

ROOT = Path(__file__).resolve().parents[2]
COLLECTIVES = "allreduce,bcast,allgather,reduce_scatter,alltoall,barrier,pingpong"


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", default="shm,tcp", help="shm, tcp or both")
    parser.add_argument("--ranks", type=numbers, default=[2, 4, 8])
    parser.add_argument("--ops", default=COLLECTIVES)
    parser.add_argument("--sizes", default="8,1024,65536,1048576,16777216", help="in bytes")
    parser.add_argument("--repeats", type=int, default=3, help="0 only reports what --csv holds")
    parser.add_argument("--budget", type=int, default=30, help="milliseconds for each cell")
    parser.add_argument("--only", help="run only the contestants whose names start with one of these")
    parser.add_argument("--csv", type=Path, help="add every run to this file, and report on all of it")
    parser.add_argument("--svg", type=Path, help="plot the ratios")
    parser.add_argument("--prefix", type=Path, default=ROOT / "target" / "mpi", help="where to install")
    return parser.parse_args()


def ours(transport: str, ranks: int, ops: str, args: argparse.Namespace) -> dict[str, list[str]]:
    """Our commands by name. Each prints CSV when given a file."""
    common = ["-n", str(ranks), "--transport", transport, "--sizes", args.sizes, "--budget", f"{args.budget}ms"]
    bench = [str(ROOT / "target" / "release" / "accl"), "bench"]
    commands = {report.OURS: [*bench, ops, *common]}
    if transport == "shm" and "allreduce" in ops.split(","):
        commands[report.OURS_SHARED] = [*bench, "allreduce", *common, "--shared-buffers"]
    return commands


def run_once(libraries: list[peers.Library], transport: str, ranks: int, args: argparse.Namespace) -> list[report.Run]:
    ops = ",".join(op for op in args.ops.split(",") if op != "pingpong" or ranks == 2)
    crowded = ranks > len(os.sched_getaffinity(0))
    runs: list[report.Run] = []
    with tempfile.NamedTemporaryFile() as file:
        jobs = {
            name: ([*argv, "--csv", file.name], dict(os.environ))
            for name, argv in ours(transport, ranks, ops, args).items()
        }
        for library in libraries:
            jobs |= library.jobs(transport, ranks, crowded, [str(args.budget), ops, args.sizes])
        for name, (argv, environment) in jobs.items():
            if not ops or (args.only and not name.startswith(tuple(args.only.split(",")))):
                continue
            print(f"{transport}, {ranks} ranks: {name}", file=sys.stderr)
            done = subprocess.run(argv, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=900)
            text = Path(file.name).read_text() if name.startswith(report.OURS) else done.stdout
            runs += [
                report.Run.read(row | {"transport": transport, "name": name})
                for row in csv.DictReader(io.StringIO(text))
            ]
    return runs


def main() -> None:
    args = parse_arguments()
    runs = report.load(args.csv) if args.csv and args.csv.exists() else []
    if args.repeats:
        libraries = peers.install(args.prefix.resolve())
        subprocess.run(["cargo", "build", "--release", "--locked", "--quiet"], cwd=ROOT, check=True)
        for _ in range(args.repeats):
            for transport in args.transports.split(","):
                for ranks in args.ranks:
                    runs += run_once(libraries, transport, ranks, args)
                    if args.csv:
                        report.save(runs, args.csv)
    cells = report.cells(runs)
    print(report.tables(cells))
    if args.svg:
        args.svg.write_text(report.plot(cells))


if __name__ == "__main__":
    main()
