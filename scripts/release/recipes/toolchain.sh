#!/bin/bash
# Usage: toolchain.sh CONDA_PLATFORM
# Fills the current directory with a compiler for glibc 2.28 (gcc/), and the headers that it lacks (kernel/): a newer
# kernel's, and those of libext2fs.
set -euo pipefail
platform=$1

micromamba create -y -p "$PWD/gcc" -c conda-forge "gxx_impl_$platform=14" "sysroot_$platform=2.28"
micromamba create -y -p "$PWD/kernel" -c conda-forge "kernel-headers_$platform=6.12"

# The addon loads libext2fs at run time, so a build needs only its headers. They are the same on x86-64 and arm64.
micromamba create -y -p "$PWD/e2fsprogs" -c conda-forge --platform linux-64 --no-deps e2fsprogs-libs
cp -r e2fsprogs/include/{ext2fs,et} kernel/*-conda-linux-gnu/sysroot/usr/include/
rm -r e2fsprogs

# conda-forge's GCC would make every program look for libraries in this directory.
sed -i 's/%{!static:-rpath [^}]*}//' gcc/lib/gcc/*/*/specs
