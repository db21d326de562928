"""Write the config of munge and Slurm, and say how to start their daemons."""

import os
import shutil
import socket

from slurm_ci.sandbox.layout import SYSTEM_PATH, Daemon, Layout
from slurm_ci.sandbox.network import HOST
from slurm_ci.sandbox.programs import COMMANDS


def prepare(layout: Layout) -> dict[str, Daemon]:
    """The daemons, in the order in which they start."""
    folder, programs = layout.folder, layout.programs
    for part in ("state", "gpu", "bin"):
        (folder / part).mkdir()
    host = socket.gethostname()
    names = dict.fromkeys([host, host.partition(".")[0], "localhost", *layout.nodes.names])
    (folder / "hosts").write_text("".join(f"{HOST} {name}\n" for name in names))
    (folder / "slurm.conf").write_text(_slurm_conf(layout))
    (folder / "plugstack.conf").write_text(layout.options.plugstack + "\n")
    # Without this, newer releases ask systemd for a cgroup, which takes root.
    cgroups = "disabled" if programs.slurm_version() >= (24, 5) else "cgroup/v1"
    (folder / "cgroup.conf").write_text(layout.options.cgroup_conf or f"CgroupPlugin={cgroups}\n")
    # A stand-in GPU has to be a character device.
    (folder / "gpu/nvidia0").symlink_to("/dev/null")
    (folder / "gpu/nvidia1").symlink_to("/dev/zero")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu/nvidia[0-1]\n")
    _link_commands(layout)

    env = {
        **programs.env,
        **layout.resolver,
        "LD_PRELOAD": str(programs.nss_wrapper),
        "PATH": f"{SYSTEM_PATH}:/usr/sbin:/sbin",
        "SLURM_CONF": str(folder / "slurm.conf"),
    }
    daemons = {"munged": _munged(layout)}
    if layout.options.accounting:
        daemons |= _accounting(layout, env)
    controller = [str(programs.program("slurmctld")), "-D"]
    daemons["slurmctld"] = Daemon(controller, env, layout.ports.slurmctld)
    for node, port in zip(layout.nodes.names, layout.ports.nodes, strict=True):
        argv = [*layout.options.machine(node), *layout.nodes.command(node, _slurmd(layout, node))]
        daemons[f"slurmd-{node}"] = Daemon(argv, env, port)
    return daemons


def _link_commands(layout: Layout) -> None:
    for name in COMMANDS:
        source, target = layout.programs.program(name), layout.folder / "bin" / name
        if name in ("srun", "salloc", "sattach"):
            # These listen too. LD_PRELOAD would spread to every task, so it is built in.
            shutil.copy(source, target)
            layout.programs.run("patchelf", "--add-needed", layout.programs.nss_wrapper, target)
        else:
            target.symlink_to(source)


def _shared_settings(layout: Layout) -> dict[str, object]:
    plugins = layout.programs.plugins
    return {
        "SlurmUser": layout.user,
        "AuthType": "auth/munge",
        # A requeued job waits for its old credential to expire: 2 minutes by default.
        "AuthInfo": f"socket={layout.sockets}/munge,cred_expire=10",
        **({"PluginDir": plugins} if plugins else {}),
    }


def _slurm_conf(layout: Layout) -> str:
    folder, ports, nodes = layout.folder, layout.ports, layout.nodes.names
    host = socket.gethostname().partition(".")[0]
    settings = _shared_settings(layout) | {
        "ClusterName": "sandbox",
        "SlurmctldHost": f"{host}({HOST})",
        "SlurmctldPort": ports.slurmctld,
        "SlurmdUser": layout.user,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": layout.sockets / "%n",
        "SlurmctldPidFile": layout.sockets / "slurmctld.pid",
        "SlurmdPidFile": layout.sockets / "slurmd-%n.pid",
        "SlurmctldLogFile": folder / "log/slurmctld.log",
        "SlurmdLogFile": folder / "log/slurmd-%n.log",
        "PlugStackConfig": folder / "plugstack.conf",
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": folder / "log/completed-jobs",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "ReturnToService": 2,
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "DefMemPerCPU": 100,
        "SchedulerParameters": (
            "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1"
        ),
        "KillWait": 2,
        "GresTypes": "gpu",
    }
    if layout.options.accounting:
        settings |= {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": HOST,
            "AccountingStoragePort": ports.slurmdbd,
            "AccountingStoragePass": layout.sockets / "munge",
            "AccountingStorageTRES": "gres/gpu",
            "JobAcctGatherType": "jobacct_gather/linux",
        }
    extra = [line.strip() for line in layout.options.extra_conf.splitlines()]
    replaced = {line.partition("=")[0].lower() for line in extra}
    lines = [f"{key}={value}" for key, value in settings.items() if key.lower() not in replaced]
    lines += [
        f"NodeName={node} NodeHostname={host} NodeAddr={HOST} Port={port} "
        "CPUs=8 RealMemory=4000 Gres=gpu:2"
        for node, port in zip(nodes, ports.nodes, strict=True)
    ]
    lines += [
        f"PartitionName=main Nodes={','.join(nodes)} Default=YES MaxTime=60 State=UP",
        f"PartitionName=small Nodes={','.join(nodes[:2])} MaxNodes=1 MaxTime=5 State=UP",
    ]
    return "\n".join([*lines, *extra, ""])


def _munged(layout: Layout) -> Daemon:
    key = layout.sockets / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    argv = [
        str(layout.programs.program("munged")),
        "--foreground",
        "--force",  # It objects to a socket that other users cannot reach, which is our aim.
        f"--key-file={key}",
        f"--socket={layout.sockets}/munge",
        f"--pid-file={layout.sockets}/munged.pid",
        f"--seed-file={layout.sockets}/munge.seed",
    ]
    return Daemon(argv, layout.programs.env)


def _slurmd(layout: Layout, node: str) -> list[str]:
    (layout.sockets / node).mkdir()
    slurmd, stepd = map(layout.programs.program, ("slurmd", "slurmstepd"))
    argv = [str(slurmd), "-D", "-N", node, "-d", str(stepd)]
    if not (shared := layout.options.node_local):
        return argv
    own = layout.folder / "nodes" / node
    own.mkdir(parents=True)
    shared.mkdir(parents=True, exist_ok=True)
    mount = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", mount, "sh", str(own), str(shared), *argv]


def _accounting(layout: Layout, env: dict[str, str]) -> dict[str, Daemon]:
    folder, ports, programs = layout.folder, layout.ports, layout.programs
    settings = _shared_settings(layout) | {
        "DbdHost": "localhost",
        "DbdAddr": HOST,
        "DbdPort": ports.slurmdbd,
        "PidFile": layout.sockets / "slurmdbd.pid",
        "LogFile": folder / "log/slurmdbd.log",
        "StorageType": "accounting_storage/mysql",
        "StorageHost": HOST,
        "StoragePort": ports.mariadb,
        "StorageUser": "slurm",
    }
    conf = folder / "slurmdbd.conf"
    conf.touch(0o600)
    conf.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    (folder / "database").mkdir()
    database = [
        str(programs.program("mariadbd")),
        "--no-defaults",
        f"--basedir={programs.tree / 'usr'}",
        f"--datadir={folder}/database",
        f"--tmpdir={layout.sockets}",
        f"--socket={layout.sockets}/mariadb",
        f"--user={layout.user}",
        f"--bind-address={HOST}",
        f"--port={ports.mariadb}",
        "--skip-grant-tables",  # The network namespace is what keeps others out.
        "--skip-name-resolve",
        "--innodb-log-file-size=16M",
        "--innodb-flush-log-at-trx-commit=0",
    ]
    return {
        "mariadb": Daemon(database, programs.env, ports.mariadb),
        "slurmdbd": Daemon([str(programs.program("slurmdbd")), "-D"], env, ports.slurmdbd),
    }
