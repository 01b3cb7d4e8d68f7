#!/bin/bash
# Builds the guest's network, runs its command, and ends the virtual machine. See boot.sh.
set -eo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run

ip link set lo up
ip link add switch type bridge
for host in 2 3; do
    ip netns add "host$host"
    ip link add "port$host" mtu 4200 master switch up type veth peer wire mtu 4200 netns "host$host"
    ip -n "host$host" -batch - <<END
address add 192.0.2.$host/24 dev wire
link set wire up
link set lo up
END
done
ip address add 192.0.2.1/24 dev switch
ip link set switch up
rdma link add rxe0 type rxe netdev switch

status=0
# Through a pipe, so that programs draw no progress bars.
bash /run/command 2>&1 | cat || status=$?
# Setting the console's mode waits for its output. QEMU's exit device is at I/O port 0x501.
stty sane
printf '%b' "\\0$(printf %o $((status > 100 ? 101 : status + 1)))" | dd of=/dev/port bs=1 seek=$((0x501)) status=none
