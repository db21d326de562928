{ [[ $- == *v* ]] && return; } 2>/dev/null
# Every bash of a job reads this through BASH_ENV. It runs on bash 4 and later.
#
# A DEBUG trap notes each command's place, and writes a record when the one before it has failed.
# The script keeps its ERR and EXIT traps. `2>/dev/null` keeps all this out of `set -x`, and the
# state is in arrays, which `set -a` cannot export. Locals start with `__`, since the script may
# have made a plain name read-only. agent/evidence/records.py reads the records.
{

if [[ -n ${SLURM_CI_BASH_ENV-} && $SLURM_CI_BASH_ENV != */watch.bash ]]; then
    eval "_slurm_ci_theirs=(\"$SLURM_CI_BASH_ENV\")"
    [[ ! -r $_slurm_ci_theirs ]] || . "$_slurm_ci_theirs" 2>&57
fi
[[ -d ${SLURM_CI_PROBE-} && $- != *i* && ${BASH_VERSION%%.*} -ge 4 ]] || return 0

declare -A _slurm_ci=(
    [probe]=$SLURM_CI_PROBE [events]=${SLURM_CI_EVENTS-} [callers]=${SLURM_CI_CALLER-}
    [shell]=${HOSTNAME%%.*}-$$-$RANDOM [start]=${PWD//[,;|]/_}
    # Of the last command: its text, place, process, number and depth of calls, and `$!` before it.
    [command]= [place]= [process]=$BASHPID [count]=0 [depth]=9 [job]=
    [idle]=     # This process's id, while its last command was a quick one.
    [failed]=-  # The site of the last failure, to tell when a retry succeeds.
    [exit]=     # Whose EXIT trap is set: ours, theirs or nobody's.
    [then]=     # What the trap itself runs, once the functions have returned.
    [program]=  # The function that stands in for the current command's program.
    [bin]=      # The folder of the wrappers, if this shell is to have them.
    [path]=     # PATH, when the wrappers were last seen on it.
    [pipes]=
)
_slurm_ci_jobs=()
# A login shell's profile may have reset PATH. In an image, the wrappers would not run.
if [[ :$PATH: == *:"${SLURM_CI_BIN-/}":* ]] || builtin shopt -q login_shell; then
    [[ ! -d ${SLURM_CI_BIN-} || ! -x ${SLURM_CI_SBATCH-} ]] || _slurm_ci[bin]=$SLURM_CI_BIN
fi
[[ -z ${_slurm_ci[events]} || ${_slurm_ci[callers]} == *,* ]] || : >>"${_slurm_ci[events]}/.bash" || :
[[ -z ${PYTEST_CURRENT_TEST-} ]] || _slurm_ci[events]=  # A test may well provoke failures.
if [[ -n ${SLURM_CI_PIPES-} && ${SLURM_CI_PIPES%% *} -ef ${SLURM_CI_EVENTS-} ]]; then
    _slurm_ci[pipes]=${SLURM_CI_PIPES#* }
fi

# For a script that may be gone when the job ends.
_slurm_ci_keep_text() {
    if [[ -n ${BASH_EXECUTION_STRING-} ]]; then
        builtin printf %s "$BASH_EXECUTION_STRING"
    elif [[ $0 == /* && $0 != "${_slurm_ci[probe]%/*}"/* && -f $0 && $- != *s* ]]; then
        builtin printf %s "$(<"$0")"
    fi
}

# Takes a kind, a value, statuses, and the place of the command that is about to run.
_slurm_ci_record() {
    local __file=${_slurm_ci[events]}/${_slurm_ci[shell]}
    [[ -n ${_slurm_ci[events]} ]] || return 0
    if [[ ( ${3-} == *[1-9]* || -n ${BASH_EXECUTION_STRING-} ) && ! -e $__file.text ]]; then
        _slurm_ci_keep_text >>"$__file.text" || :
    fi
    [[ $1 == entered ]] && __file+=.${_slurm_ci[process]}.${_slurm_ci[count]} || __file+=.$BASHPID
    builtin printf '%s\0' "$1" "${2-}" "${3-}" "${_slurm_ci[place]}" "${_slurm_ci[command]}" \
        "${4-}" "${BASH_COMMAND:0:4000}" >>"$__file.bash" ||
        [[ ${3-} != *[1-9]* ]] || builtin true >|"${_slurm_ci[events]}/.whole" || :
}

# Between two of the shell's own quick commands there is nothing to do, which keeps loops fast.
_slurm_ci_is_quick() {
    case $BASH_COMMAND in
    *'$('[!\(]* | *'`'* | *'<('* | *PYTHONPATH*) return 1 ;;
    '[[ '* | '[ '* | '(('* | for\ * | case\ * | echo\ * | printf\ * | read\ *) ;;
    export\ * | continue) ;;
    *=*) [[ $BASH_COMMAND != *\ * || $BASH_COMMAND == *=\$\(\(*\)\) ]] ;;
    *) return 1 ;;
    esac
}

_slurm_ci_is_idle() {
    _slurm_ci[then]=
    case ${_slurm_ci[idle]}:${_slurm_ci_last[1]}:${_slurm_ci_last[2]-}:${_slurm_ci_last[3]-} in
    "$BASHPID":0:0: | "$BASHPID":0:1:) _slurm_ci_is_quick ;;
    "$BASHPID":1:1:)
        [[ ! -e ${_slurm_ci[events]}/${_slurm_ci[shell]}.$BASHPID.${_slurm_ci[count]}.bash ]] &&
            _slurm_ci_is_quick
        ;;
    *) return 1 ;;
    esac
}

_slurm_ci_step() {
    case ${FUNCNAME[1]-} in _slurm_ci_* | kill | */*) return ;; esac
    local __flags=$- IFS=';' __place
    builtin set +eux
    [[ ! -o pipefail ]] || __flags+=P
    [[ $BASH_VERSION > 5.1 ]] || __flags+=O
    __place="${_slurm_ci[callers]}|${_slurm_ci[shell]},$BASHPID.$((${_slurm_ci[count]} + 1)),$__flags"
    __place+=",${BASH_LINENO[*]},${_slurm_ci[start]};${PWD//[,;|]/_},${BASH_SOURCE[*]:1}"
    _slurm_ci_outcome "${_slurm_ci_last[1]}" "${_slurm_ci_last[*]:2}" "$__place"
    [[ ${_slurm_ci[command]} != trap\ * ]] || _slurm_ci_look_at_exit_trap
    _slurm_ci[command]=$BASH_COMMAND _slurm_ci[place]=$__place _slurm_ci[process]=$BASHPID
    _slurm_ci[depth]=${#BASH_LINENO[@]} _slurm_ci[count]=$((${_slurm_ci[count]} + 1))
    _slurm_ci[job]=${!-} _slurm_ci[idle]=
    ! _slurm_ci_is_quick || _slurm_ci[idle]=$BASHPID
    [[ ${_slurm_ci[count]} != 1 || -z ${BASH_SOURCE[1]} ]] || _slurm_ci_note_file "${BASH_SOURCE[1]}"
    builtin export SLURM_CI_CALLER="$__place"
    _slurm_ci_keep_variables "$BASH_COMMAND"
    _slurm_ci_before "$BASH_COMMAND"
    [[ -z ${_slurm_ci[pipes]} ]] || _slurm_ci_await_output
    [[ $__flags != *[eu]* ]] || builtin set -"${__flags//[!eu]/}"
    [[ $__flags != *x* ]] || _slurm_ci[then]+='builtin set -x'
}

_slurm_ci_outcome() {
    local __site=${_slurm_ci[place]##*|}
    __site=${__site#*,*,*,}${_slurm_ci[command]}
    if [[ $BASHPID != "${_slurm_ci[process]}" ]]; then
        _slurm_ci[exit]= _slurm_ci_jobs=()
        # A subshell. If it is only a `$(...)` of the last command, that command has not run yet.
        [[ ${_slurm_ci[command]} == *"$BASH_COMMAND"* ]] ||
            _slurm_ci_record entered "$BASHPID" "$2" "$3"
    elif [[ ${!-} != "${_slurm_ci[job]}" ]]; then
        _slurm_ci_jobs[$!]=1
        _slurm_ci_record started "$!" "$2" "$3"
    elif ((${#BASH_LINENO[@]} - 1 > ${_slurm_ci[depth]})); then
        # A function or a sourced file begins, so these statuses are an earlier command's.
        [[ ${FUNCNAME[2]-} != source ]] || _slurm_ci_note_file "${BASH_SOURCE[2]}"
    elif [[ $2 != *[1-9]* ]]; then
        # A block whose redirection fails sets `$?` and leaves PIPESTATUS alone.
        [[ $1 == 0 ]] || _slurm_ci_record skipped "" "$1" "$3"
        [[ $__site != "${_slurm_ci[failed]}" ]] || _slurm_ci_record recovered "" "$2" "$3"
    else
        case ${_slurm_ci[command]%% *} in
        @HOUSEKEEPING@)
            local __subshell=${_slurm_ci[events]}/${_slurm_ci[shell]}.$BASHPID.${_slurm_ci[count]}
            # The status may be that of a pipeline, or of a subshell that came after it.
            [[ $2 == *\;* || -e $__subshell.bash || ${_slurm_ci[command]} == wait\ -* ]] || return
            ;;
        esac
        _slurm_ci[failed]=$__site
        _slurm_ci_record failed "$1" "$2" "$3"
    fi
}

_slurm_ci_note_file() {
    local __file=$1
    [[ $__file == /* ]] || __file=$PWD/$__file
    [[ $__file == "${_slurm_ci[probe]%/*}"/* ]] || _slurm_ci_record ran "$__file"
}

# Scripts replace these variables. A command that names PYTHONPATH sees it without our folder.
_slurm_ci_keep_variables() {
    local __site=${_slurm_ci[probe]}/site __shims=${_slurm_ci[probe]}/shims:
    [[ -z ${_slurm_ci[program]} ]] || builtin unset -f "${_slurm_ci[program]}"
    _slurm_ci[program]=
    [[ ${PATH-} != *"$__shims"* ]] || PATH=${PATH//"$__shims"/}
    [[ -z ${_slurm_ci[bin]} || ${PATH-} == "${_slurm_ci[path]}" ]] || _slurm_ci_keep_wrappers
    if [[ $1 == *PYTHONPATH* ]]; then
        case ${PYTHONPATH-} in
        "$__site") builtin unset PYTHONPATH ;;
        "$__site":*) PYTHONPATH=${PYTHONPATH#"$__site":} ;;
        esac
        _slurm_ci_use_shims "$1"
    elif [[ ${PYTHONPATH-}: != "$__site":* ]]; then
        if [[ -z ${PYTHONPATH+set} || $(builtin declare -p PYTHONPATH) == "declare -x"* ]]; then
            builtin export PYTHONPATH="$__site${PYTHONPATH:+:$PYTHONPATH}"
        else
            _slurm_ci_use_shims "$1"
        fi
    fi
    if [[ ${BASH_ENV-} != */watch.bash ]]; then
        builtin export SLURM_CI_BASH_ENV="${BASH_ENV-}" BASH_ENV="${_slurm_ci[probe]}/watch.bash"
    fi
    [[ $1 != exec\ * ]] || SLURM_CI_CALLER=${_slurm_ci[callers]}
}

# Our folder has to stay in front of the first that has Slurm's commands.
_slurm_ci_keep_wrappers() {
    local __bin=${_slurm_ci[bin]} __before= __rest=${PATH-}: __folder
    while __folder=${__rest%%:*} && [[ -n $__rest && $__folder != "$__bin" ]]; do
        if [[ -x $__folder/srun || -x $__folder/sbatch ]]; then
            __rest=${__rest//"$__bin":/}
            PATH=$__before$__bin:${__rest%:}
            break
        fi
        __before+=$__folder: __rest=${__rest#*:}
    done
    _slurm_ci[path]=${PATH-}
}

# For `PYTHONPATH=src python x.py`: each program in `shims` puts our folder back.
_slurm_ci_use_shims() {
    local __rest=$1 __program
    case $1 in echo\ * | *which\ * | *command\ -* | type\ * | *\$PATH* | *\$\{PATH*) return ;; esac
    PATH=$__shims$PATH
    # No search finds a program that is named by its path. A function of that name stands in.
    while [[ $__rest == *\ * && ${__rest%% *} == *=* ]]; do __rest=${__rest#* }; done
    __program=${__rest%% *}
    [[ $__rest != "$1" && $__program == *[/\$]* && $__program != *[\(\`]* ]] || return
    __program=$(builtin eval "builtin set -- $__program; builtin echo \$1")
    [[ $__program == */* && -f $__program && -x $__program ]] || return
    _slurm_ci_stand_in "$__program" "$__program" && _slurm_ci[program]=$__program
}

_slurm_ci_stand_in() {
    [[ $1$2 != *[!/[:alnum:]._+=~-]* ]] &&
        builtin eval "function $1 { { _slurm_ci_run $2 \"\$@\" || return; } 57>&2 2>/dev/null; }"
}

_slurm_ci_run() {
    local __path=${_slurm_ci[probe]}/site${PYTHONPATH:+:$PYTHONPATH} __how=command
    [[ ${PYTHONPATH-}: != "${_slurm_ci[probe]}"/site:* ]] || __path=$PYTHONPATH
    # Where bash would have become the program, it still does.
    [[ $BASHPID == "${_slurm_ci[process]}" && ${BASH_EXECUTION_STRING-} != *"${_slurm_ci[command]}" ]] ||
        __how=exec
    PYTHONPATH=$__path $__how "$@" 2>&57 57>&- || return
}

_slurm_ci_before() {
    if [[ $BASHPID != "$$" || -n ${BASH_EXECUTION_STRING-} ]]; then
        # Here bash becomes its last command, unless there is an EXIT trap. So have one only for
        # the filters that end a pipeline.
        case ${1%% *} in
        tee | cat | grep | sed | awk | tail | head | ts | tr) _slurm_ci_watch_exit ;;
        *) _slurm_ci_unwatch_exit ;;
        esac
    else
        _slurm_ci_watch_exit
    fi
    case $1 in
    trap\ *DEBUG* | trap\ *RETURN* | set\ +T* | set\ -v* | set\ -[a-z]v* | set\ -[a-z][a-z]v* | \
        set\ -o\ verbose* | *BASH_XTRACEFD=*)
        _slurm_ci_retire
        ;;
    trap | trap\ * | *'(trap '* | *'(trap)'*) _slurm_ci_unwatch_exit ;;
    wait | wait\ [!-]*) _slurm_ci_plan_waits "${1#wait}" ;;
    pkill\ * | killall\ * | */bin/kill\ * | xargs*\ kill*) _slurm_ci_record killed "% $1" ;;
    ./*) _slurm_ci_note_file "${1%% *}" ;;
    esac
}

# A last command has no next one to report it, so an EXIT trap stands in where the script has none.
_slurm_ci_watch_exit() {
    [[ -z ${_slurm_ci[exit]} ]] || return
    builtin trap '{ ! _slurm_ci_exit "$_"; } 2>/dev/null' EXIT
    _slurm_ci[exit]=ours
}

_slurm_ci_unwatch_exit() {
    [[ ${_slurm_ci[exit]} == ours ]] || return
    builtin trap - EXIT
    _slurm_ci[exit]=
}

_slurm_ci_look_at_exit_trap() {
    case $(builtin trap -p EXIT) in
    "") _slurm_ci[exit]= ;;
    *) _slurm_ci[exit]=theirs ;;
    esac
}

_slurm_ci_exit() {
    local __pid
    for __pid in "${!_slurm_ci_jobs[@]}"; do
        builtin kill -0 "$__pid" || builtin wait "$__pid" || _slurm_ci_record abandoned "$__pid" "$?"
    done
}

# `wait` forgets every status but the last that it is asked for, so ask for each one before it
# does. The asking is left to the trap itself, where the script's signal traps find their "$@".
# In old versions, no signal would cut `builtin wait` short.
_slurm_ci_plan_waits() {
    local IFS=$' \t\n' __pid __jobs __quiet __named=${1%%[<>]*}
    [[ $__named != *[\(\`]* && ! -o posix && -n ${_slurm_ci[events]} ]] || return
    __named=$(builtin eval "builtin echo ${__named% [0-9&]}")
    # In a subshell, `jobs` would leave out those that have ended.
    __jobs=${_slurm_ci[events]}/.${_slurm_ci[shell]}.$BASHPID
    builtin jobs -p >|"$__jobs" || return
    __jobs=" $(<"$__jobs") "
    [[ -n $__named || $1 != *\$* ]] || return
    for __pid in ${__named:-$__jobs ${!_slurm_ci_jobs[*]}}; do
        [[ $__pid != *[!0-9]* && ${_slurm_ci[then]} != *" $__pid "* ]] || continue
        __quiet=
        if [[ $__jobs != *[[:space:]]$__pid[[:space:]]* ]]; then
            # What else `$!` has named may be a process substitution, which need never end.
            [[ -n ${_slurm_ci_jobs[__pid]-} ]] || continue
            [[ -n $__named ]] || ! builtin kill -0 "$__pid" ||
                [[ $__pid == "$!" && $__jobs == *[0-9]* ]] || continue
            [[ -n $__named ]] || __quiet='2>/dev/null'
        fi
        builtin unset "_slurm_ci_jobs[$__pid]"
        _slurm_ci[then]+="{ command wait $__pid $__quiet; _slurm_ci_waited $__pid \$?; } && "
    done
    _slurm_ci[then]="{ ${_slurm_ci[then]} :; } 2>&57 || :; "
}

_slurm_ci_waited() {
    local __again=0
    if (($2 > 128)); then
        # Either the job died of a signal, or a trapped signal cut the wait short.
        # bash remembers a job's status, but only under its last process: for others, 127.
        builtin kill -0 "$1" || [[ " $(builtin jobs -rp) " == *[[:space:]]$1[[:space:]]* ]] ||
            builtin wait "$1" || __again=$?
        if ((__again != $2 && __again != 127)); then
            _slurm_ci_jobs[$1]=1
            builtin eval "wait() { { builtin unset -f wait; return $2; } 2>/dev/null; }"
            return 1
        fi
    fi
    _slurm_ci_record waited "$1" "$2"
} 2>/dev/null

# The script wants what we use, or would show it.
_slurm_ci_retire() {
    _slurm_ci_record retired
    _slurm_ci_unwatch_exit
    builtin unset -f kill
    _slurm_ci[then]='builtin trap - RETURN DEBUG; builtin set +T; '
    SLURM_CI_CALLER=${_slurm_ci[callers]}
}

# The supervisor copies the output to the script's own file, which the next command may read.
_slurm_ci_await_output() {
    local IFS=' ' __pipe __nothing __tries=0
    case ${BASH_COMMAND%% *} in echo | printf | export | local | for | '(('*) return ;; esac
    for __pipe in ${_slurm_ci[pipes]}; do
        while builtin read -t 0 <"$__pipe" && ((__tries++ < 500)); do
            builtin read -t 0.002 __nothing <"${_slurm_ci[pipes]##* }"
        done
    done
}

# A job that the script kills has not failed. This is a function so that traps reach it too.
kill() {
    {
        local __flags=$- __status=0 __said IFS=' ' __word __living=
        builtin set +x
        for __word; do
            [[ $__word != *[!0-9]* ]] && ! builtin kill -0 "$__word" || __living+=" $__word"
        done
        case " $* " in *" -0 "* | *" -s 0 "*) ;; *) _slurm_ci_record killed "$__living" ;; esac
    } 2>/dev/null
    if ! command kill "$@" 2>/dev/null; then
        # Signal 0 gets the same complaint, which must name the script's line and not ours.
        __status=1
        [[ ${1-} != -[sn] ]] || shift
        [[ ${1-} != -* ]] || shift
        __said=$(command kill -0 "$@" 2>&1) || :
        __said=${__said//"${BASH_SOURCE[0]}: line $((LINENO - 1)):"/"${BASH_SOURCE[1]:-$0}: line $BASH_LINENO:"}
        [[ -z $__said ]] || builtin printf '%s\n' "$__said" >&2
    fi
    { [[ $__flags != *x* ]] || builtin set -x; return $__status; } 2>/dev/null
}

[[ -z ${_slurm_ci[bin]} || ${SLURM_CI_SBATCH-} != /*/sbatch ]] ||
    _slurm_ci_stand_in "$SLURM_CI_SBATCH" "${_slurm_ci[bin]}/sbatch" || :
builtin trap '{ : "$_"; } 2>/dev/null' RETURN
builtin set -T
builtin trap '{ _slurm_ci_last=("$_" "$?" "${PIPESTATUS[@]}"); _slurm_ci_is_idle || _slurm_ci_step || :; builtin eval "${_slurm_ci[then]}"; : "$_slurm_ci_last"; } 57>&2 2>/dev/null' DEBUG

} 57>&2 2>/dev/null
