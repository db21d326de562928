import pytest

from slurm_ci.agent.repeats import parse_time_left


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0:59\n", 59),
        ("1:02:03", 3723),
        ("2-00:00:01", 172801),
        ("UNLIMITED\n", float("inf")),
        ("INVALID", None),
        ("", None),
    ],
)
def test_the_time_left_is_read_as_squeue_prints_it(text, seconds):
    assert parse_time_left(text) == seconds
