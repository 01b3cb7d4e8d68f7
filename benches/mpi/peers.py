"""The MPI libraries to compare with: how to install each, and how to run it at its best."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).with_name("grid.c")
DEFAULT_OPEN_MPI = "openmpi"

Job = tuple[list[str], dict[str, str]]


@dataclass
class Library:
    """An installed library, and the benchmark built against it."""

    name: str
    prefix: Path
    program: Path

    def jobs(self, transport: str, ranks: int, crowded: bool, arguments: list[str]) -> dict[str, Job]:
        """Its commands and their environments, by name."""
        launcher = "mpirun.openmpi" if self.prefix == Path("/usr") else "mpiexec"
        argv = [str(self.prefix / "bin" / launcher), "-n", str(ranks), str(self.program), *arguments]
        base = dict(os.environ, PATH=f"{self.prefix / 'bin'}:{os.environ['PATH']}")
        settings = {"intel": self.intel, "mpich": self.mpich}.get(self.name, self.open_mpi)
        return {
            self.name + suffix: (argv, base | more) for suffix, more in settings(transport == "tcp", crowded).items()
        }

    def intel(self, tcp: bool, crowded: bool) -> dict[str, dict[str, str]]:
        libraries = str(self.prefix / "lib")
        settings = {"I_MPI_ROOT": str(self.prefix), "I_MPI_PIN": "0", "I_MPI_FABRICS": "shm"}
        settings |= {"LD_LIBRARY_PATH": libraries, "FI_PROVIDER_PATH": libraries, "I_MPI_HYDRA_IFACE": "lo"}
        if tcp:
            # Without the last of these, its collectives use shared memory all the same.
            settings |= {
                "I_MPI_FABRICS": "ofi",
                "FI_PROVIDER": "tcp",
                "FI_TCP_IFACE": "lo",
                "I_MPI_COLL_INTRANODE": "pt2pt",
            }
        if crowded:
            settings |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
        return {"": settings}

    def mpich(self, tcp: bool, crowded: bool) -> dict[str, dict[str, str]]:
        if crowded:
            return {}  # It only spins, and takes milliseconds for each message.
        over_tcp = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        return {"": over_tcp if tcp else {}}

    def open_mpi(self, tcp: bool, crowded: bool) -> dict[str, dict[str, str]]:
        settings = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        # Versions 4 and 5 have different names for these.
        settings |= {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
        if crowded:
            settings |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
            settings |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
        if tcp:
            return {
                "": settings | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
            }
        no_cma = {"OMPI_MCA_smsc": "^cma", "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
        return {"": settings, "-no-cma": settings | no_cma}


def install(folder: Path) -> list[Library]:
    """Intel MPI from PyPI; Open MPI and MPICH from conda-forge, or without micromamba Debian's Open MPI."""
    intel = folder / "intel"
    if not (intel / "include" / "mpi.h").exists():
        call(sys.executable, "-m", "venv", intel)
        call(intel / "bin" / "pip", "install", "--quiet", "impi-rt", "impi-devel")
    libraries = [build("intel", intel, folder)]
    if shutil.which("micromamba"):
        for name in (DEFAULT_OPEN_MPI, "mpich"):
            if not (folder / name / "include" / "mpi.h").exists():
                call("micromamba", "create", "--quiet", "--yes", "--prefix", folder / name, "-c", "conda-forge", name)
            libraries.append(build(name, folder / name, folder))
        return libraries
    if not shutil.which("mpicc.openmpi"):
        call(*([] if os.geteuid() == 0 else ["sudo"]), "apt-get", "install", "--yes", "openmpi-bin", "libopenmpi-dev")
    call("mpicc.openmpi", "-O2", SOURCE, "-o", folder / "grid-debian")
    return [*libraries, Library(DEFAULT_OPEN_MPI, Path("/usr"), folder / "grid-debian")]


def build(name: str, prefix: Path, folder: Path) -> Library:
    program, libraries = folder / f"grid-{name}", prefix / "lib"
    call(
        "cc",
        "-O2",
        SOURCE,
        "-o",
        program,
        f"-I{prefix / 'include'}",
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-lmpi",
    )
    return Library(name, prefix, program)


def call(*argv: str | Path) -> None:
    subprocess.run(argv, check=True, stdout=sys.stderr)
