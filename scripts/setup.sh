# shellcheck shell=bash
# Set-up shared by the scripts in this directory. Source it; it prints only to standard error,
# and leaves the working directory alone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Debian's name for each package, then Fedora's.
build_packages=(
    ca-certificates:ca-certificates
    gcc:gcc
    libc6-dev:glibc-devel
    libclang-dev:clang-devel
    clang:clang
    pkg-config:pkgconf-pkg-config
    libibverbs-dev:rdma-core-devel
    ibverbs-providers:libibverbs
)
test_packages=(
    g++:gcc-c++
    ibverbs-utils:libibverbs-utils
    iproute2:iproute
    perftest:perftest
    tcpdump:tcpdump
    valgrind:valgrind
    shellcheck:ShellCheck
    openmpi-bin:openmpi
)

output=${CARGO_TARGET_DIR:-$root/target}
[[ $output == /* ]] || output=$PWD/$output
# Cargo would take a relative one from whichever directory a script is in by then.
export CARGO_TARGET_DIR=$output

say() { printf '%s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

# For a script that has set `usage`.
misuse() {
    # shellcheck disable=SC2154
    say "error: $1"$'\n'"$usage"
    exit 2
}

has() { command -v "$1" >/dev/null; }

# A value of [workspace.package].
workspace_value() { sed -n "s/^$1 = \"\(.*\)\"/\1/p" "$root/Cargo.toml"; }

require_rust() {
    local needed found
    needed=$(workspace_value rust-version)
    # Right after rustup's installer, cargo is there but not yet on the path.
    has cargo || PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin
    if ! has cargo || ! found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) || [[ -z $found ]]; then
        die "Rust $needed or later is needed. Install it from https://rustup.rs (with rustup already there: 'rustup default stable'), then run this again."
    fi
    if ! printf '%s\n' "$needed" "$found" | sort --version-sort --check=quiet; then
        die "Rust $found is older than the $needed that is needed. Run 'rustup update', or install it from https://rustup.rs."
    fi
}

is_installed() {
    # shellcheck disable=SC2016 # the variable is dpkg's
    dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

# Installs those of the DEBIAN[:FEDORA] packages that are missing. Without apt, it names them.
require_packages() {
    local package missing=() as_root=()
    if ! has apt-get || ! has dpkg-query; then
        for package; do
            has rpm && rpm --quiet -q --whatprovides "${package#*:}" || missing+=("${package#*:}")
        done
        ((${#missing[@]} == 0)) ||
            say "note: only Debian and Ubuntu are set up automatically. This needs (by Fedora's names): ${missing[*]}"
        return
    fi
    for package; do
        is_installed "${package%:*}" || missing+=("${package%:*}")
    done
    ((${#missing[@]})) || return 0

    local remedy="As root, run: apt-get install ${missing[*]}"
    if ((EUID != 0)); then
        has sudo || die "packages are missing, and there is no sudo. $remedy"
        as_root=(sudo)
    fi
    say "Installing ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # One unreachable source fails the update, though the packages may come from another.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >&2 ||
        die "the packages could not be installed. $remedy"
}

set_up_for_build() {
    require_rust
    require_packages "${build_packages[@]}"
}

set_up_for_tests() {
    require_rust
    require_packages "${build_packages[@]}" "${test_packages[@]}"
}

require_card() {
    local devices=(/sys/class/infiniband/*)
    [[ -e ${devices[0]} ]] || devices=(none)
    [[ -e /sys/class/infiniband/$1/node_type ]] ||
        die "there is no RDMA device named '$1'. This host has: ${devices[*]##*/}"
}
