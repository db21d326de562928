"""Who has approved a pull request."""

from collections.abc import Iterator
from typing import Any

from slurm_ci.github.api import Api, text


def approvals(api: Api, pr: int, commit: str | None = None) -> Iterator[Any]:
    """The approvals that are the last word of someone with write access; of `commit`, if given."""
    last = {
        text(review, "user.login"): review
        for review in api.each(f"pulls/{pr}/reviews")
        # A later comment leaves an approval standing.
        if text(review, "state") in ("APPROVED", "CHANGES_REQUESTED", "DISMISSED")
    }
    for login, review in last.items():
        approved = text(review, "state") == "APPROVED"
        if approved and commit in (None, text(review, "commit_id")) and api.can_write(login):
            yield review
