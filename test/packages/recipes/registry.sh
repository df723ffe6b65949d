#!/bin/bash
# Puts Debian's docker-registry in the current directory. Installing its package would start a server.
set -euo pipefail
apt-get download -qq docker-registry
dpkg-deb -x ./*.deb debian
cp debian/usr/bin/docker-registry .
rm -r debian ./*.deb
