# shellcheck shell=bash
# Builds and boots the Soft-RoCE guest. Source it after setup.sh.
# shellcheck disable=SC2154 # `root` and `output` are setup.sh's

guest_packages=(qemu-system-x86 busybox-static cpio kmod xz-utils iproute2)
guest_modules=(virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe rdma_ucm)
guest_cache=$(realpath -m "$output/softroce")

# The package of Debian's kernel 6.12, which is the default from Debian 13 on.
kernel_package() {
    local meta
    for meta in linux-image-6.12-amd64 linux-image-amd64; do
        apt-cache depends "$meta" 2>/dev/null | grep -om1 'linux-image-[0-9].*+.*-amd64$' && return
    done
}

# Leaves the kernel and, in load order, the modules in $guest_cache/kernel. Nothing is installed.
fetch_kernel() {
    local package work=$guest_cache/partial module count=100
    package=$(kernel_package) || { apt-get -qq update >&2 || true; package=$(kernel_package); } ||
        die "apt knows no Debian kernel. As root, run 'apt-get update'; on another system, use a debian:12 container."
    say "Unpacking $package"
    rm -rf "$work"
    mkdir -p "$work/kernel/modules"
    (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package") >&2 ||
        die "$package could not be downloaded. As root, run 'apt-get update'."
    # depmod reads every module that it finds, so most are left in the package.
    dpkg-deb --fsys-tarfile "$work"/*.deb | tar -x -C "$work" --wildcards \
        './boot/vmlinuz-*' '*/modules.builtin*' '*/modules.order' \
        '*/kernel/'{crypto,lib,fs/9p,fs/netfs,net/9p,net/ipv4,net/ipv6} \
        '*/kernel/drivers/'{virtio,infiniband/core,infiniband/sw,'net/dummy.*'} '*/kernel/fs/configfs'
    [[ -d $work/lib ]] || ln -s usr/lib "$work/lib"
    local version=${package#linux-image-}
    /sbin/depmod -b "$work" "$version"
    /sbin/modprobe -C /dev/null -d "$work" -S "$version" --show-depends -a "${guest_modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >"$work/order"
    while read -r module; do
        count=$((count + 1))
        xz -dcf "$module" >"$work/kernel/modules/$count-$(basename "$module" .xz)"
    done <"$work/order"
    mv "$work"/boot/vmlinuz-* "$work/kernel/vmlinuz"
    echo "${guest_modules[*]}" >"$work/kernel/wanted"
    rm -rf "$guest_cache/kernel"
    mv "$work/kernel" "$guest_cache/kernel"
    rm -rf "$work"
}

# Boots the kernel. It ends when the guest reboots or panics, or after the time in $1.
qemu() {
    timeout --foreground --kill-after=10 "$1" qemu-system-x86_64 "${@:2}" -cpu max -smp 2 -m 2048 \
        -nodefaults -display none -nic none -no-reboot -kernel "$guest_cache/kernel/vmlinuz" \
        -append 'console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nowatchdog cryptomgr.notests' </dev/null 9>&-
}

# Inside another virtual machine, KVM may open and still fail to run a kernel, so it is tried:
# with no initramfs, a boot that works ends in a panic within seconds.
accelerator() {
    local known
    known=$guest_cache/kernel/accelerator-$(</proc/sys/kernel/random/boot_id)
    if [[ ! -s $known ]]; then
        if qemu 5s -accel kvm &>/dev/null; then echo kvm; else echo tcg; fi >"$known"
    fi
    cat "$known"
}

prepare_guest() {
    if [[ $(uname -m) != x86_64 ]] || ! has apt-get; then
        die "the guest needs Debian on x86-64; on another system, use a debian:12 container."
    fi
    require_packages "${guest_packages[@]}" "$@"
    mkdir -p "$guest_cache"
    # One guest at a time, as they would share the cache and the job folder.
    exec 9>"$guest_cache/lock"
    flock 9
    grep -qsxF "${guest_modules[*]}" "$guest_cache/kernel/wanted" || fetch_kernel

    local tree=$guest_cache/tree
    rm -rf "$tree" "$guest_cache/job"
    mkdir -p "$tree/bin" "$guest_cache/job"
    cp /bin/busybox "$tree/bin/"
    cp -r "$guest_cache/kernel/modules" "$root/scripts/softroce/init" "$tree/"
    (cd "$tree" && find . | cpio --quiet -o -H newc) >"$guest_cache/initramfs"
    rm -rf "$tree"
}

# Runs the command in the guest, from the present directory, and returns its status.
run_in_guest() {
    local job=$guest_cache/job limit=${MLX5_DIRECT_GUEST_TIMEOUT:-15m}
    {
        printf 'export PATH=%q\n' "$PATH:/usr/sbin:/sbin"
        printf 'set -o pipefail; cd %q &&' "$PWD"
        printf ' %q' "$@"
        # The serial port is a terminal, on which programs would draw progress bars.
        echo ' 2>&1 | cat'
    } >"$job/command"
    qemu "$limit" -accel "$(accelerator)" -initrd "$guest_cache/initramfs" \
        -serial "file:$job/console" -serial stdio \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=${job//,/,,},mount_tag=job,security_model=none" || true
    if [[ ! -s $job/status ]]; then
        tail -n 40 "$job/console" >&2
        die "the guest stopped, or ran past $limit, before the command ended. Its console is in $job/console."
    fi
    return "$(<"$job/status")"
}
