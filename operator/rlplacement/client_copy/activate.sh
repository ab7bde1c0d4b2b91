# shellcheck shell=bash
# The Ray container sources this before `ray start`, so that all of Ray's processes inherit the variables.
# PYTHONPATH also reaches the image's other virtual environments, such as those of NeMo-RL's workers.
PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$(dirname "${BASH_SOURCE[0]}")"
export PYTHONPATH
rlplacement_user_base=$(python3 -m rlplacement.client_copy.register) || exit 1
[ -z "$rlplacement_user_base" ] || export PYTHONUSERBASE="$rlplacement_user_base"
