#!/usr/bin/env bash
# Runs a command in a virtual machine that has Soft-RoCE, and ends with its status. It needs no root and no KVM.
#
# The guest sees this host's files read-only, and has no link to the outside. Its RDMA device is at 192.0.2.1,
# and its namespaces `host2` and `host3`, at 192.0.2.2 and 192.0.2.3, have none.
set -euo pipefail
if (($# == 0)); then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
PATH=$PATH:/usr/sbin:/sbin
here=$(cd "$(dirname "$0")" && pwd)
hash qemu-system-x86_64 busybox depmod modprobe cpio rdma ibv_devices || {
    echo "install qemu-system-x86 busybox-static kmod cpio iproute2 ibverbs-providers ibverbs-utils" >&2
    exit 2
}

# Debian's kernel is unpacked once, and never installed.
package=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')
release=${package#linux-image-}
kernel=${XDG_CACHE_HOME:-$HOME/.cache}/accl-peer/$package
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ ! -e $kernel/modules.txt ]]; then
    (cd "$work" && apt-get download -qq "$package")
    dpkg-deb -x "$work"/*.deb "$work/package"
    [[ -d $work/package/lib ]] || ln -s usr/lib "$work/package/lib"
    depmod -b "$work/package" "$release"
    # Soft-RoCE needs crc32_generic, but does not declare it.
    modprobe -d "$work/package" -S "$release" --show-depends -a \
        virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe veth bridge |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >"$work/modules.txt"
    mkdir -p "$kernel"
    xargs cp -t "$kernel" <"$work/modules.txt"
    cp "$work/package/boot/vmlinuz-$release" "$kernel/vmlinuz"
    sed 's|.*/||' "$work/modules.txt" >"$kernel/modules.txt"
fi

mkdir "$work/initrd"
cp "$kernel"/*.ko* "$kernel/modules.txt" "$(command -v busybox)" "$here"/{init,guest.sh} "$work/initrd"
printf 'cd %q && exec %s\n' "$PWD" "${*@Q}" >"$work/initrd/command"
(cd "$work/initrd" && find . | cpio --quiet -o -H newc) >"$work/initrd.cpio"

# The guest ends QEMU with twice its command's status plus three, which no failure of QEMU's own gives.
status=0
timeout "${SOFT_ROCE_TIMEOUT:-600}" qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 1G -nodefaults -no-reboot \
    -display none -serial stdio -device isa-debug-exit -nic none \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -kernel "$kernel/vmlinuz" -initrd "$work/initrd.cpio" \
    -append "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off" </dev/null || status=$?
if ((status < 3 || status % 2 == 0)); then
    echo "the virtual machine failed or timed out (status $status)" >&2
    exit 1
fi
exit $(((status - 3) / 2))
