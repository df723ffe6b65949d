#!/bin/bash
# Usage: released.sh COMMIT
# Fills the current directory with that commit, built.
set -euo pipefail
git -C "$(dirname "$0")/../../.." archive "$1" | tar -x
scripts/setup
