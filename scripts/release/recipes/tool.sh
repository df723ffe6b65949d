#!/bin/bash
# Usage: tool.sh PROGRAM PACKAGE
# Puts one self-contained program of a conda-forge package in the current directory.
set -euo pipefail
micromamba create -y -p "$PWD/conda" -c conda-forge "$2"
cp "conda/bin/$1" .
rm -r conda
