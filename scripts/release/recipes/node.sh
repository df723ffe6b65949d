#!/bin/bash
# Usage: node.sh CONDA_PLATFORM TOOL_PREFIX
# Fills the current directory with Node 24: runtime/bin/node, the libraries that it loads, include/ and LICENSE.
set -euo pipefail
platform=$1 tools=$2

# OpenSSL has the path of its configuration and modules compiled in. That must be a place that only root can write.
CONDA_OVERRIDE_GLIBC=2.28 micromamba create -y -p "$PWD/conda" -c conda-forge --platform "$platform" \
  --relocate-prefix /usr/libexec/volready nodejs=24

# The addon loads libext2fs to scan ext4. A node has its own copy, but the image has only what is taken here.
CONDA_OVERRIDE_GLIBC=2.28 micromamba install -y -p "$PWD/conda" -c conda-forge --platform "$platform" --no-deps \
  e2fsprogs-libs || [[ $platform != linux-64 ]]

take() {
  [[ -e conda/$1 && ! -e runtime/$1 ]] || return 0
  install -D "conda/$1" "runtime/$1"
  "${tools}strip" --strip-debug "runtime/$1"
  for library in $("${tools}objdump" -p "runtime/$1" | awk '$1 == "NEEDED" {print $2}'); do take "lib/$library"; done
}
take bin/node
take lib/libext2fs.so.2

mkdir include
cp -r conda/include/node include/

for record in conda/conda-meta/*.json; do
  node -p 'const { name, version, license } = require(process.argv[1]); `==== ${name} ${version} (${license})\n`' "./$record"
  texts=$(node -p 'require(process.argv[1]).extracted_package_dir' "./$record")/info/licenses
  [[ ! -d $texts ]] || find "$texts" -type f -exec cat {} +
done > LICENSE
cat conda/share/licenses/*/RUNTIME.LIBRARY.EXCEPTION >> LICENSE
echo "libext2fs is an unchanged shared library that you may replace. Its source is at https://e2fsprogs.sourceforge.net" >> LICENSE
rm -r conda
