#!/bin/bash
# Usage: glibc.sh CONDA_PLATFORM
# Fills lib/ with the parts of glibc that the image needs, since it has no base image to take them from.
set -euo pipefail

CONDA_OVERRIDE_GLIBC=2.39 micromamba create -y -p "$PWD/conda" -c conda-forge "sysroot_$1=2.39"
mkdir lib
cp -L conda/*/sysroot/lib64/{ld-linux-*.so.?,lib{c,dl,m,pthread,rt}.so.?} lib/
rm -r conda
