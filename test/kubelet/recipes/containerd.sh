#!/bin/bash
# Fills the current directory with bin/, which holds Debian 13's containerd. Debian 12's has no NRI. Installs nothing.
set -euo pipefail
mkdir -p bin apt/{lists/partial,cache,empty}

# shellcheck disable=SC2016 # apt expands this variable.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" > apt/sources.list
options=(
  -qq -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$PWD/apt/cache" -o Dir::State::Lists="$PWD/apt/lists"
  -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts="$PWD/apt/empty"
)
apt-get "${options[@]}" update
apt-get "${options[@]}" download containerd
dpkg-deb -x ./containerd_*.deb debian
cp debian/usr/bin/{containerd,containerd-shim-runc-v2,ctr} bin/
# The guest borrows this machine's C library, so what starts here starts there.
bin/containerd --version

rm -r apt debian ./*.deb
