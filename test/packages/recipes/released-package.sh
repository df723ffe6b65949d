#!/bin/bash
# Usage: released-package.sh CHECKOUT FORMAT
# Puts one package of a built checkout in the current directory.
set -euo pipefail
checkout=$1 format=$2 output=$PWD
cd "$checkout"
# Only the image needs conda-forge's compiler. Without it a package takes the addon that is already built, which saves a minute.
if [[ $format != image ]]; then
  mkdir "$output/path"
  ln -s /bin/false "$output/path/micromamba"
  PATH=$output/path:$PATH
fi
node_modules/.bin/tsx scripts/dist.ts --output "$output" "$format"
rm -rf "$output/path"
