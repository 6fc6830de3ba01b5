#!/usr/bin/env bash
# Installs this checkout's last commit on every host of a TPU slice, and starts training there:
#
#   scripts/launch_tpu_pod.sh NAME ZONE llama-512m --data.path /mnt/tokens \
#       --checkpoint.directory gs://BUCKET/run
#   scripts/launch_tpu_pod.sh --log NAME ZONE     shows the end of each host's log
#   scripts/launch_tpu_pod.sh --stop NAME ZONE    saves the run, and waits until it has ended
#
# The run goes on without this machine. Start it again to resume. Hosts need Python 3.11 or later;
# PYTHON names it.
set -euo pipefail

action=start
case "${1:-}" in --log | --stop) action=${1#--} && shift ;; esac
if [ $# -lt 2 ]; then
  echo "usage: $0 [--log | --stop] TPU_NAME ZONE [arguments of sparseloco train]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

on_all_hosts() { gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$1"; }
# A run holds this lock for as long as it lives, so a stale process id is never signalled.
idle='flock --nonblock sparseloco.lock true'

case $action in
  log) on_all_hosts 'tail -n 30 sparseloco.log' ;;
  stop)
    on_all_hosts "$idle || { kill -TERM \"\$(cat sparseloco.pid)\"; flock sparseloco.lock true; }
      tail -n 3 sparseloco.log"
    ;;
  start)
    on_all_hosts "$idle || { echo 'A run is under way here. End it with --stop.' >&2; exit 1; }"
    archive=$(mktemp)
    trap 'rm -f "$archive"' EXIT
    git -C "$(dirname "$0")/.." archive --format=tar HEAD >"$archive"
    gcloud compute tpus tpu-vm scp "$archive" "$name:sparseloco.tar" --zone="$zone" --worker=all
    on_all_hosts "source=\$(mktemp -d) && tar -xf sparseloco.tar -C \"\$source\" &&
      $(printf %q "${PYTHON:-python3}") -m venv sparseloco-env &&
      sparseloco-env/bin/pip install --quiet \"\$source[tpu]\" && rm -rf \"\$source\""
    # The hosts' shell reads the command, so every word is quoted for it.
    on_all_hosts "exec 9>sparseloco.lock && flock --nonblock 9 && {
      nohup $(printf '%q ' sparseloco-env/bin/sparseloco train "$@") \
        </dev/null >>sparseloco.log 2>&1 &
      echo \$! >sparseloco.pid; }"
    echo "Started. To follow it: $0 --log $name $zone"
    ;;
esac
