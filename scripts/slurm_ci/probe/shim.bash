#!/usr/bin/env bash
# Stands in for a Python program whose command line sets PYTHONPATH. This bash reads watch.bash,
# which puts our folder back in that variable.
__shims=${0%/*}: __program=${0##*/}
PATH=${PATH//"$__shims"/}
[[ ! $(type -P "$__program") -ef $0 ]] && type -P "$__program" >/dev/null && exec "$__program" "$@"
echo "$__program: command not found" >&2
exit 127
