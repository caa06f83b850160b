#!/usr/bin/env bash
# Install an old torch in an environment of its own, for the tests alone. Needs micromamba.
set -euo pipefail
prefix=${PACELINE_TEST_CACHE:-$HOME/.cache/paceline-tests}/old-torch
[ -d "$prefix/lib/python3.11/site-packages/torch" ] ||
  micromamba create -y -q -p "$prefix" -c conda-forge python=3.11 'pytorch-cpu=2.8' numpy
