#!/usr/bin/env bash
# Install Horovod 0.28.1 for PyTorch, with Gloo and Open MPI, into a venv that has torch.
#   horovod.sh VENV
# The build takes 5 CPU-minutes and 1.5 GB for each of JOBS (2), so its wheel is kept in
# $PACELINE_TEST_CACHE (default ~/.cache/paceline-tests). Needs cmake, g++ and libopenmpi-dev.
set -euo pipefail
venv=$(realpath "${1:?usage: horovod.sh VENV}")
pip=("$venv/bin/pip" --quiet)
built_for=$("$venv/bin/python" -c '
import sys, importlib.metadata as m; print(sys.implementation.cache_tag, m.version("torch"), sep="-")')
wheels=${PACELINE_TEST_CACHE:-$HOME/.cache/paceline-tests}/horovod-$built_for

if ! compgen -G "$wheels/horovod-0.28.1-*.whl" > /dev/null; then
  for program in cmake g++ mpicxx; do
    command -v $program > /dev/null ||
      { echo "No $program: apt install cmake g++ libopenmpi-dev openmpi-bin" >&2; exit 1; }
  done
  echo "Building Horovod; this takes a few minutes, once."
  tmp=$(mktemp -d)
  trap 'rm -rf "$tmp"' EXIT
  # Horovod's CMake pins C++14 and strips -std= from CXXFLAGS, so a compiler wrapper has the last
  # word. -O0 keeps the build short: good for tests, not for timing Horovod's collectives.
  cat > "$tmp/cxx" << WRAPPER
#!/bin/sh
case "\$*" in
  *" -c "*/horovod/torch/*.cc) std=gnu++20 ;;
  *) std=gnu++17 ;;
esac
exec g++ "\$@" -std=\$std ${HOROVOD_OPT:--O0} -g0 -w
WRAPPER
  chmod +x "$tmp/cxx"
  "${pip[@]}" install wheel setuptools packaging
  CXX=$tmp/cxx MAKEFLAGS=-j${JOBS:-2} \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
    HOROVOD_WITH_GLOO=1 HOROVOD_WITH_MPI=1 \
    "${pip[@]}" wheel --no-cache-dir --no-deps --no-build-isolation -w "$wheels" horovod==0.28.1
fi
"${pip[@]}" install "$wheels"/horovod-0.28.1-*.whl cffi
"$venv/bin/python" -c 'import horovod.torch as hvd; assert hvd.gloo_built() and hvd.mpi_built()'
