#!/usr/bin/env bash
# Run a command with a fresh test cluster, named in $PACELINE_TEST_KUBERNETES. Needs root.
# Its image localhost/host:1 has this machine's /usr and the project's .venv, but not Paceline.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
export K8S_TOOLS=${PACELINE_TEST_CACHE:-$HOME/.cache/paceline-tests}/kubernetes
K8S_HOST_MOUNTS=$("$here/../../.venv/bin/python" -c '
import sys; print(":".join(dict.fromkeys(["/usr", sys.base_prefix, sys.prefix])))')
PACELINE_TEST_KUBERNETES=$(mktemp -d)
export K8S_HOST_MOUNTS PACELINE_TEST_KUBERNETES
trap '"$here/kubernetes/down.sh" "$PACELINE_TEST_KUBERNETES" &&
  rm -rf --one-file-system "$PACELINE_TEST_KUBERNETES"' EXIT
"$here/kubernetes/up.sh" "$PACELINE_TEST_KUBERNETES"
"$@"
