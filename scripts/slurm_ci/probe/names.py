"""Commands that are no work, even where they are missing."""

PREPARATION = frozenset({
    "cd", "pushd", "source", ".", "module", "ml", "conda", "mamba", "micromamba", "spack",
    "activate", "workon", "return", "exit", "mkdir", "cp", "mv", "ln", "chmod", "rsync", "scp",
    "tar", "unzip", "wget",
})  # fmt: skip
"""Their failure matters only through what it keeps from running, or what it passes on."""

HOUSEKEEPING = frozenset({
    "[", "[[", "((", ":", "alias", "bg", "break", "case", "continue", "declare", "deactivate",
    "dirs", "disown", "echo", "enable", "export", "false", "fg", "for", "getopts", "hash", "jobs",
    "kill", "let", "local", "mapfile", "popd", "printf", "pwd", "read", "readarray", "readonly",
    "select", "set", "shift", "shopt", "test", "trap", "true", "type", "typeset", "ulimit", "umask",
    "unalias", "unset", "wait", "command", "awk", "basename", "bc", "cat", "chgrp", "chown", "cmp",
    "column", "cut", "date", "df", "diff", "dirname", "du", "egrep", "expr", "file", "find", "free",
    "getent", "git", "grep", "gzip", "head", "hostname", "id", "jq", "ldd", "ls", "lsof", "mktemp",
    "nproc", "numfmt", "pgrep", "pkill", "killall", "printenv", "ps", "pstree", "readlink",
    "realpath", "rm", "rmdir", "sed", "seq", "sleep", "sort", "stat", "sync", "tail", "tee", "top",
    "htop", "touch", "tr", "tree", "ts", "uname", "uniq", "uptime", "watch", "wc", "whereis",
    "which", "whoami", "yes", "zip", "curl", "ssh", "mail", "sendmail", "ping", "nc", "netstat",
    "ss", "ip", "ifconfig", "dig", "host", "nslookup", "dmesg", "sysctl", "sudo", "lsb_release",
    "vmstat", "iostat", "mpstat", "sar", "dstat", "tput", "clear", "nvidia-smi", "nvtop", "gpustat",
    "dcgmi", "rocm-smi", "rocminfo", "amd-smi", "hl-smi", "xpu-smi", "npu-smi", "neuron-ls",
    "neuron-top", "ibstat", "ibstatus", "ibv_devinfo", "ibv_devices", "ibdev2netdev", "ofed_info",
    "fi_info", "ucx_info", "ompi_info", "lscpu", "lspci", "lsblk", "lsmod", "lstopo", "numastat",
    "lfs", "quota", "scontrol", "squeue", "sinfo", "sacct", "sacctmgr", "sstat", "sprio", "sshare",
    "seff", "scancel",
})  # fmt: skip
