#!/usr/bin/env bash
# Installs this checkout's last commit on every host of a TPU slice, and trains there:
#
#   scripts/launch_tpu_pod.sh NAME ZONE llama-512m --data.path /mnt/tokens \
#       --checkpoint.directory gs://BUCKET/run
#
# Run it again to resume. Hosts need Python 3.11 or later; PYTHON names it.
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "usage: $0 TPU_NAME ZONE [arguments of sparseloco train]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
git -C "$(dirname "$0")/.." archive --format=tar HEAD >"$archive"
gcloud compute tpus tpu-vm scp "$archive" "$name:sparseloco.tar" --zone="$zone" --worker=all

on_all_hosts() { gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$1"; }
# The hosts' shell reads the command, so every word is quoted for it.
on_all_hosts "rm -rf sparseloco-src && mkdir sparseloco-src && tar -xf sparseloco.tar -C sparseloco-src &&
  $(printf %q "${PYTHON:-python3}") -m venv sparseloco-env &&
  sparseloco-env/bin/pip install --quiet './sparseloco-src[tpu]'"
on_all_hosts "$(printf '%q ' sparseloco-env/bin/sparseloco train "$@")"
