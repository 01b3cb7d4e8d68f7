"""Sums a vector over all ranks: accl run -n 4 -- python allreduce.py"""

import accl_peer
import numpy as np

with accl_peer.init() as world:
    values = np.full(1024, world.rank, np.float32)
    world.allreduce(values)
    print(f"rank {world.rank} of {world.size}: the sum of all rank numbers is {values[0]:g}")
