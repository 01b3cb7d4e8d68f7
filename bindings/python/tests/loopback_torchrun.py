"""torchrun, whose store listens on loopback and not on every interface."""

import socket
import sys

import accl_peer
import torch.distributed as dist
from torch.distributed.run import main

_, host, port = accl_peer.Cluster.local(1).ranks[0]
# torchrun shares a store of this process that has its port.
listener = socket.create_server((host, port)).detach()
store = dist.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener)
main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
