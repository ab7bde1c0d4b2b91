# shellcheck shell=bash disable=SC2317,SC2329
# Runs a launch script that manages Ray by itself inside a Ray job, where Ray runs already and must stay.
# The stand-ins are functions, since a script that changes PATH would get past programs.

ray() {
  case "${1-} ${2-}" in
    "start "* | "stop "*) echo "rlplacement: KubeRay runs Ray, so this is skipped: ray $1" >&2 ;;
    "job submit") RAY_ADDRESS=$RLPLACEMENT_RAY_ADDRESS python3 -m rlplacement.client_copy.submit "${@:3}" ;;
    *) command ray "$@" ;;
  esac
}

rlplacement_kill() {
  if [[ " ${*:2} " =~ \ (ray|python|gcs)[[:alnum:]_:.]*\ (-[^ ]*\ )*$ ]]; then
    echo "rlplacement: this would end the job itself, so it is skipped: $*" >&2
  else
    command "$@"
  fi
}
pkill() { rlplacement_kill pkill "$@"; }
killall() { rlplacement_kill killall "$@"; }

export -f ray rlplacement_kill pkill killall
# Scripts set RAY_ADDRESS to the dashboard for `ray job submit`, and a driver can't connect to that.
export RLPLACEMENT_RAY_ADDRESS=${RAY_ADDRESS:-auto}
exec "$@"
