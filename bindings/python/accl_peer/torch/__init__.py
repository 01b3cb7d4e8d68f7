"""Importing this module registers "accl", a `torch.distributed` backend for CPU tensors.

import accl_peer.torch
torch.distributed.init_process_group("accl")
"""

import torch.distributed as dist

from .group import Options, ProcessGroup, create

__all__ = ["Options", "ProcessGroup"]

dist.Backend.register_backend("accl", create, extended_api=True, devices=["cpu"])
