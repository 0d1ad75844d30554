#!/usr/bin/env bash
# Sourced by both builders, with their arguments. Finds or compiles the programs, checks them, and sets
# `bin`, `arch`, `glibc`, `version` and `out`. The builder has set `root` and `format`.
: "${root:?}" "${format:?}"

# Rocky Linux 8 has this one, and is the oldest distribution that the packages are for.
newest_glibc=2.28

refuse() { echo "$0: $*" >&2; exit 1; }

arch=
if [ "${1:-}" = --arch ]; then
  case ${2:-} in
    x86_64 | amd64) arch=x86_64 ;;
    aarch64 | arm64) arch=aarch64 ;;
    *) refuse "--arch takes x86_64 or aarch64" ;;
  esac
  shift 2
fi
[[ $# -le 1 && ${1:-} != -* ]] || refuse "usage: $0 [--arch x86_64|aarch64] [OUT]"
target=${CARGO_TARGET_DIR:-$root/target}
out=$(realpath -m "${1:-$target/$format}")

if [ -n "${LAGGARD_BIN:-}" ]; then
  bin=$(realpath "$LAGGARD_BIN")
else
  bin=$("$root/deploy/wheel/compile" "$arch")
fi

glibc=2.17
for program in "$bin"/{laggard,laggard-agent,libnccl_profiler_laggard.so}; do
  [ -f "$program" ] || refuse "$program is missing"
  headers=$(LC_ALL=C readelf --file-header --version-info "$program")
  case $headers in
    *Machine:*X86-64*) built_for=x86_64 ;;
    *Machine:*AArch64*) built_for=aarch64 ;;
    *) refuse "$program is for neither x86_64 nor aarch64" ;;
  esac
  [ "$built_for" = "${arch:=$built_for}" ] || refuse "$program is for $built_for, not $arch"
  glibc=$({ echo "$glibc"; sed -n 's/.*Name: GLIBC_\([0-9.]\+\).*/\1/p' <<<"$headers"; } | sort -V | tail -n 1)
  printf '%s\n' "$glibc" "$newest_glibc" | sort -V -C ||
    refuse "$program needs glibc $glibc, and the packages may need $newest_glibc at most. Build it with deploy/wheel/compile"
done

if [ "$arch" = "$(uname -m)" ]; then
  version=$("$bin/laggard" --version | cut -d ' ' -f 2)
else
  version=$(sed -n '/^\[workspace.package\]/,/^$/s/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
fi
# Both formats sort 1.0~rc1 before 1.0.
version=${version//-/'~'}
mkdir -p "$out"
