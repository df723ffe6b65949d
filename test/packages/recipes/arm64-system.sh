#!/bin/bash
# Unpacks Debian 13's Node for arm64 and its libraries into root/, for qemu-user. Installs and runs nothing.
set -euo pipefail
mmdebstrap --quiet --variant=extract --architectures=arm64 --include=nodejs --skip=output/dev trixie root
ln -s usr/lib root/lib
# qemu-user looks for every absolute path here first, and must find only programs.
rm -rf --one-file-system root/{dev,etc,tmp,var}
