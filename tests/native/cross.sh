#!/usr/bin/env bash
# Check the forms of the runtime that this machine cannot build for itself. The NEON kernels run under
# qemu, against the portable ones. The Windows form is compiled, and its system calls are linked.
# Debian: g++-aarch64-linux-gnu qemu-user g++-mingw-w64-x86-64-posix
set -euo pipefail
cd "$(dirname "$0")/../../src/ggtool/native"
target=$(mktemp -d)
trap 'rm -rf "$target"' EXIT

flags=(-std=c++20 -I. -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Werror)
# As one unit, these read the standard headers once.
printf '#include "%s.cpp"\n' os thread_pool executor profile choose ../../../tests/native/compare_sets >"$target/runtime.cpp"

kernel_set() { # compiler, name, header, flags...
  "$1" "${flags[@]}" "-DGG_KERNEL_SET=$2_kernels" "-DGG_SIMD_HEADER=\"simd/$3.h\"" "${@:4}" kernel_set.cpp
}

arm=aarch64-linux-gnu-g++
kernel_set $arm neon neon -O1 -march=armv8.2-a+dotprod -c -o "$target/neon.o" &
neon_build=$!
kernel_set $arm portable portable -O1 -c -o "$target/portable.o"
$arm "${flags[@]}" -DGG_ARM -c "$target/runtime.cpp" -o "$target/runtime.o"

windows=x86_64-w64-mingw32-g++-posix
$windows "${flags[@]}" -DGG_X86 -fsyntax-only "$target/runtime.cpp"
kernel_set $windows avx512 avx512 -march=cascadelake -fsyntax-only
kernel_set $windows avx_vnni avx2 -march=alderlake -DGG_AVX_VNNI -fsyntax-only
$windows "${flags[@]}" -DGG_X86 -shared os.cpp thread_pool.cpp -o "$target/runtime.dll"
echo "the Windows form compiles"

wait $neon_build
$arm -static "$target"/{runtime,portable,neon}.o -o "$target/compare_sets"
qemu-aarch64 -cpu neoverse-n1 "$target/compare_sets"
