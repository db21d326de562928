"""Give each node a host name of its own that every node resolves, without root.

Scripts take their rendezvous address from `hostname` or `scontrol show hostnames`. nss_wrapper
cannot serve them: under it, PyTorch fails to connect to any IPv4 address.
"""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from slurm_ci.sandbox.network import HOST

NAMES = ("n1", "n2", "n3", "n4")
ADDRESSES = ("127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4")
"""The nodes' names where namespaces are forbidden, because an address needs no resolving."""

_SYSTEM_HOSTS = Path("/etc/hosts")
_BECOME = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec "$@"'


@dataclass(frozen=True)
class Nodes:
    hosts: Path | None
    """What the nodes see as /etc/hosts. None where namespaces are forbidden."""

    @property
    def names(self) -> tuple[str, ...]:
        return NAMES if self.hosts else ADDRESSES

    def command(self, name: str, argv: list[str]) -> list[str]:
        """Runs `argv` as on that node."""
        if not self.hosts:
            return argv
        unshare = ["unshare", "--mount", "--uts", "--propagation=slave"]
        if os.geteuid():  # It is root only while it sets the node up.
            unshare.append("--map-root-user")
            argv = ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}", *argv]
        return [*unshare, "sh", "-c", _BECOME, "sh", str(self.hosts), name, *argv]


def prepare(folder: Path) -> Nodes:
    hosts = folder / "node-hosts"
    ours = "".join(f"{HOST} {name}\n" for name in ("localhost", *NAMES))
    hosts.write_bytes(
        ours.encode() + (_SYSTEM_HOSTS.read_bytes() if _SYSTEM_HOSTS.exists() else b"")
    )
    nodes = Nodes(hosts)
    trial = nodes.command(NAMES[0], ["getent", "ahostsv4", NAMES[-1]])
    try:
        resolved = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except FileNotFoundError:
        return Nodes(None)
    return nodes if resolved.startswith(HOST.encode()) else Nodes(None)
