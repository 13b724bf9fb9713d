# Read before a job's command line, so that a program that fails ends the line with its status.
# `set -e -o pipefail` would not do: it fails `yes | pip …`, and passes over `train && test; echo done` and `train & wait`.
# _paceline_chains has the numbers of the lines in which nothing but && looks at a status.
set -E -o pipefail
declare -A _paceline_started

# A program gets SIGPIPE, and 141, when its reader has had enough, as `head` has.
_paceline_failed() {
  local status
  [[ ${FUNCNAME[*]} == *source* ]] && return 0 # the files that activate environments expect no such rule
  for status in "${@:2}"; do
    if ((status != 0 && status != 141)); then exit "$status"; fi
  done
  _paceline_excused=$1
}

_paceline_next() {
  [[ $BASH_COMMAND == *_paceline_program* ]] && return 0 # the line has ended
  if (($1 != 0 && $1 != 141)) && [[ $_paceline_chains == *" ${_paceline_line-} "* ]]; then
    [[ $_paceline_command == @(\[|\(\(|test |grep |which |type |command -v)* ]] || exit "$1"
  fi
  if [[ $3 != "${_paceline_latest-}" ]]; then _paceline_note_jobs; fi
  _paceline_line=$2 _paceline_latest=$3 _paceline_command=$BASH_COMMAND
}

# bash forgets a job soon after it has ended, but keeps its status for `wait PID`.
_paceline_note_jobs() {
  local pid IFS=$'\n'
  for pid in $(jobs -p); do _paceline_started[$pid]=1; done
}

wait() {
  local pid status worst=0
  if (($#)); then builtin wait "$@" || return; return; fi
  _paceline_note_jobs
  for pid in "${!_paceline_started[@]}"; do
    builtin wait "$pid" 2>/dev/null && status=0 || status=$?
    # 127 is a process that was waited for already, and 143 one that the line itself has ended.
    case $status in 0 | 127 | 141 | 143) ;; *) worst=$status ;; esac
  done
  _paceline_started=()
  return "$worst"
}

trap '_paceline_failed "$BASH_COMMAND" "${PIPESTATUS[@]}" $?' ERR
trap 'if (($? == 141)) && [[ $_paceline_command == "${_paceline_excused-}" ]]; then exit 0; fi' EXIT
