"""Who has approved a pull request."""

from collections.abc import Iterator
from typing import Any

from slurm_ci.github.api import Api, text


def last_words(api: Api, pr: int) -> dict[str, Any]:
    """Each reviewer's review that stands. A later comment leaves it standing."""
    return {
        text(review, "user.login"): review
        for review in api.each(f"pulls/{pr}/reviews")
        if text(review, "state") in ("APPROVED", "CHANGES_REQUESTED", "DISMISSED")
    }


def approvals(api: Api, pr: int, commit: str | None = None) -> Iterator[Any]:
    """The approvals that are the last word of someone with write access; of `commit`, if given."""
    for login, review in last_words(api, pr).items():
        approved = text(review, "state") == "APPROVED"
        if approved and commit in (None, text(review, "commit_id")) and api.can_write(login):
            yield review
