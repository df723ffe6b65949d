#!/bin/bash
# Fills the current directory with Debian's NFS server, unpacked and never installed, so that none starts here.
set -euo pipefail

apt-get download -qq nfs-kernel-server nfs-common rpcbind netbase libtirpc3 libtirpc-common libwrap0 libnsl2
for package in ./*.deb; do
  dpkg-deb -x "$package" .
  rm "$package"
done
rm -r usr/share
