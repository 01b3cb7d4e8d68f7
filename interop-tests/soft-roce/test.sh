#!/usr/bin/env bash
# Tests the transports verbs and roce against Linux's Soft-RoCE, by starting itself again in boot.sh's guest.
#
# usage: test.sh ACCL [PATTERN]
# ACCL is a build with the feature verbs. Only the steps whose names match PATTERN run.
set -euo pipefail
accl=$(realpath "$1")
pattern=${2:-.}
if [[ ${3-} != --guest ]]; then
    exec "$(dirname "$0")/boot.sh" "$(realpath "$0")" "$accl" "$pattern" --guest
fi
cd /run
trap 'jobs -pr | xargs -r kill' EXIT
passed=0

# Runs a command under a name. A failure ends the script.
step() {
    [[ $1 =~ $pattern ]] || return 0
    echo "== $1 (at $SECONDS s)"
    "${@:2}"
    passed=$((passed + 1))
}

# Writes a cluster file with a rank at each of these hosts. Only host 1 has the RDMA device.
cluster() {
    local port=5500
    printf 'timeout = "60s"\nschedule = "firmware"\n'
    for host in "$@"; do
        printf '[[rank]]\nkind = "cpu"\naddress = "192.0.2.%s:%s"\n' "$host" $((port++))
    done
}

# Runs accl as a rank at a host: over verbs where the device is, and elsewhere over roce.
at() {
    local host=$1 rank=$2
    shift 2
    if ((host == 1)); then
        exec "$accl" "$@" --cluster cluster.toml --rank "$rank" --transport verbs
    fi
    exec ip netns exec "host$host" "$accl" "$@" --cluster cluster.toml --rank "$rank" --transport roce
}

# The conformance cases, among ranks at these hosts.
conform() {
    local hosts=("$@") agents=() pids=()
    cluster "$@" >cluster.toml
    for rank in "${!hosts[@]}"; do
        ((hosts[rank] != 1)) || continue
        agents+=(--agent "$rank=192.0.2.${hosts[rank]}:7000")
        at "${hosts[rank]}" "$rank" agent --listen "192.0.2.${hosts[rank]}:7000" &
        pids+=($!)
    done
    "$accl" conform --cluster cluster.toml --transport verbs --ranks $# --deadline 60s "${agents[@]}"
    for pid in "${pids[@]}"; do
        kill "$pid"
        wait "$pid" || true
    done
}

# Checked calls that are larger than the registered memory, from ordinary and from shared buffers.
large() {
    local hosts=("$@") pids
    cluster "$@" >cluster.toml
    printf '[rdma]\npartition_key = 0x7fff\nservice_level = 3\ntraffic_class = 106\n' >>cluster.toml
    for flags in "--schedule tuned --shared-buffers" "--schedule firmware --shared-buffers" "--schedule firmware"; do
        pids=()
        for rank in "${!hosts[@]}"; do
            # shellcheck disable=SC2086
            at "${hosts[rank]}" "$rank" bench allreduce,allgather --sizes 600K,1500K --iterations 1 $flags &
            pids+=($!)
        done
        for pid in "${pids[@]}"; do wait "$pid"; done
    done
}

# Expects this message from a rank that is started through the command after it.
refused() {
    local message=$1 status=0
    shift
    "$@" "$accl" call barrier --cluster cluster.toml --rank 0 --transport "${transport:-verbs}" 2>error || status=$?
    cat error
    ((status == 2)) && grep -qF "$message" error
}

# Runs a command with a file or folder hidden by another.
hiding() {
    # shellcheck disable=SC2016
    unshare --mount sh -c 'mount --bind "$1" "$0" && shift && exec "$@"' "$@"
}

step "verbs against verbs, 2 ranks" conform 1 1
step "verbs against verbs, 3 ranks" conform 1 1 1
step "roce against the kernel, 2 ranks" conform 1 2
step "roce against the kernel, 3 ranks" conform 2 1 3
step "large calls" large 1 1 2

cluster 1 1 >cluster.toml
mkdir empty
library=$(ldconfig -p | awk '/libibverbs.so.1 / { print $NF }')
step "no library" refused "libibverbs.so.1 is not installed" hiding "$library" /dev/null
step "no driver" refused "has no RDMA device" hiding /etc/libibverbs.d empty
step "no locked memory" refused "may lock only 64 KiB" prlimit --memlock=65536 setpriv --bounding-set -ipc_lock
printf '[rdma]\npartition_key = 0x8001\n' >>cluster.toml
step "no such partition" refused "set partition_key to one of: 0xffff" env
cluster 1 2 | sed '0,/"cpu"/! s/"cpu"/"fpga"/' >cluster.toml
transport=roce step "a device takes the port" refused "the RDMA device rxe0 takes" env
cluster 1 1 >cluster.toml
printf '[rdma]\ndevice = "mlx5_0"\n' >>cluster.toml
step "no such device" refused "rxe0 port 1 GID 1 (192.0.2.1, RoCE v2)" env
echo "$passed passed, 0 failed"
((passed > 0))
