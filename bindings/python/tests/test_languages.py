"""Ranks in different languages in one communicator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from accl_peer import Cluster


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_examples_of_each_language_sum_together(tmp_path, transport):
    if "ACCL_EXAMPLES" not in os.environ:
        pytest.skip("ACCL_EXAMPLES does not name the other languages' allreduce examples")
    programs = [[program] for program in os.environ["ACCL_EXAMPLES"].split(os.pathsep)]
    programs.append([sys.executable, Path(__file__).parents[1] / "examples/allreduce.py"])
    size = len(programs)
    (tmp_path / "cluster.toml").write_text(Cluster.local(size, transport=transport, timeout=60).to_toml())
    environment = os.environ | {"ACCL_CLUSTER": str(tmp_path / "cluster.toml")}
    ranks = [
        subprocess.Popen(program, env=environment | {"ACCL_RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank, program in enumerate(programs)
    ]
    outcomes = [(process.communicate()[0], process.returncode) for process in ranks]
    ending = f"of {size}: the sum of all rank numbers is {sum(range(size))}\n"
    assert outcomes == [(f"rank {rank} {ending}", 0) for rank in range(size)]
