"""A verdict that could not be posted, as one job output: a job's token dies after 24 hours."""

import base64
import json
import zlib

from slurm_ci.errors import ConfigError
from slurm_ci.github.posting import State
from slurm_ci.result import Result

# It travels on in a variable, and Linux limits one to 128 KiB.
_MOST_BYTES = 120_000
_BULK = {
    "history": True,
    "checks": {"__all__": {"data"}},
    "jobs": {"__all__": {"details": True, "checks": {"__all__": {"data"}}}},
}


def pack(state: State, result: Result) -> str:
    """In base64: GitHub drops an output that holds a line of a secret, even a lone brace."""
    packed = _encoded(state, result)
    if len(packed) > _MOST_BYTES:
        bare = {"jobs": (), "checks": (), "notes": (), "reason": result.reason[:1000]}
        packed = _encoded(state | {"checks": {}, "writes": []}, result.model_copy(update=bare))
    return packed


def unpack(packed: str) -> tuple[State, Result]:
    try:
        state, result = json.loads(zlib.decompress(base64.b64decode(packed)))
        return dict(state), Result.model_validate(result)
    except (ValueError, TypeError, zlib.error):
        raise ConfigError(
            "`unposted` is damaged; give it the report's output of that name"
        ) from None


def _encoded(state: State, result: Result) -> str:
    document = [state, result.model_dump(exclude=_BULK)]  # type: ignore[arg-type]
    return base64.b64encode(zlib.compress(json.dumps(document).encode(), 9)).decode()
