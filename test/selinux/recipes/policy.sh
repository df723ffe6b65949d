#!/bin/bash
# Compiles inside/policy.cil into ./policy, for the guest's kernel to load. Installs and loads nothing.
set -euo pipefail

apt-get download -qq secilc libsepol2
for package in ./*.deb; do dpkg-deb -x "$package" debian; done
{
  printf '(category %s)\n' c{0..1023}
  echo "(categoryorder ($(echo c{0..1023})))"
} > categories.cil
LD_LIBRARY_PATH=$(echo debian/{,usr/}lib/*-linux-gnu | tr ' ' :) debian/usr/bin/secilc --output policy \
  --filecontext /dev/null categories.cil "$(dirname "$0")/../inside/policy.cil"
rm -r debian ./*.deb categories.cil
