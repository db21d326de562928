#!/usr/bin/env bash
# Stands in for a Python program whose command line sets PYTHONPATH. watch.bash has already put our
# folder back in that variable, and has taken this file's folder off PATH.
PATH=${PATH//"${0%/*}":/}
type -P "${0##*/}" >/dev/null || { echo "${0##*/}: command not found" >&2; exit 127; }
exec "${0##*/}" "$@"
