#!/bin/bash
# Puts helm in the current directory.
set -euo pipefail
micromamba create -y -p "$PWD/conda" -c conda-forge kubernetes-helm=4
cp conda/bin/helm .
rm -r conda
