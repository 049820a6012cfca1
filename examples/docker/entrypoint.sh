# Runs a command in the oneAPI environment that the base image sets up, where it has one.
command=("$@")
set --
steps=$(dirname "$0")/oneapi.sh
if [[ -s $steps ]]; then
  # To stderr, so that `crosscard doctor --json` stays JSON.
  source "${ONEAPI_ROOT:-/opt/intel/oneapi}/setvars.sh" --force >&2
  source "$steps" >&2
fi
exec "${command[@]}"
