#!/bin/bash
# Usage: addon.sh ARCH TOOL_PREFIX KERNEL_HEADERS NODE_PREFIX
# Makes volready.node in the current directory, from binding.gyp, with the compiler of toolchain.sh.
set -euo pipefail
arch=$1 tools=$2 kernel_headers=$3 node_prefix=$4
release=$(realpath "$(dirname "$0")/..")

mkdir work
ln -s "$release"/../../{binding.gyp,native,node_modules} work/
cp "$release/old-glibc.h" work/
"${tools}gcc" -dM -E -include errno.h - < /dev/null |
  sed -En 's/^#define (E[A-Z0-9]+) [0-9]+$/case \1: return "\1";/p' > work/errno-cases.h
ccache=$(command -v ccache || true)
export CC=${tools}gcc CXX="$ccache ${tools}g++" CXXFLAGS="-isystem $kernel_headers -include ../old-glibc.h" LDFLAGS=
(cd work && node_modules/.bin/node-gyp rebuild --loglevel=error --jobs max --arch "$arch" --nodedir "$node_prefix")
mv work/build/Release/volready.node .
rm -r work
