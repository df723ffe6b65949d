#!/bin/bash
# Usage: toolchain.sh CONDA_PLATFORM
# Fills the current directory with a compiler for glibc 2.28 (gcc/), and newer kernel headers than come with it (kernel/).
set -euo pipefail
platform=$1

micromamba create -y -p "$PWD/gcc" -c conda-forge "gxx_impl_$platform=14" "sysroot_$platform=2.28"
micromamba create -y -p "$PWD/kernel" -c conda-forge "kernel-headers_$platform=6.12"

# conda-forge's GCC would make every program look for libraries in this directory.
sed -i 's/%{!static:-rpath [^}]*}//' gcc/lib/gcc/*/*/specs
