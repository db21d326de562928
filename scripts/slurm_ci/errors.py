"""Every error that a user can meet. A message says what happened and what to do next."""


class SlurmCIError(Exception):
    """Printed without a traceback; the process then exits with `exit_code`."""

    exit_code = 3


class ConfigError(SlurmCIError):
    """Bad config, usage or input file."""

    exit_code = 2


class ClusterError(SlurmCIError):
    """The cluster refused, failed or could not be reached."""


class ConnectionLost(ClusterError):
    """The link broke, and another try may succeed."""


class LoginRefused(ClusterError):
    """A mistake in the settings, unless the same login has worked before: then, a reboot."""


class ServiceError(SlurmCIError):
    """GitHub or another service failed."""


class Cancelled(SlurmCIError):
    """A signal or a newer run ended this one."""

    exit_code = 130
