#!/usr/bin/env bash
# Install conda-forge's Open MPI 5 beside the system's MPIs, for the tests alone. Needs micromamba.
set -euo pipefail
prefix=${PACELINE_TEST_CACHE:-$HOME/.cache/paceline-tests}/openmpi5
[ -x "$prefix/bin/mpirun" ] || micromamba create -y -q -p "$prefix" -c conda-forge 'openmpi=5.0'
