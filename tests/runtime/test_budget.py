import logging

from fastpart._runtime.budget import Budget


def test_the_log_shows_the_limit_and_where_it_came_from(caplog, set_threads):
    set_threads(3)
    with caplog.at_level(logging.DEBUG, "fastpart"):
        Budget.of(1 << 20)
        default = Budget.of(None)
    assert caplog.messages == [
        "memory limit: 1048576 bytes (given), divided among 2 tasks",
        f"memory limit: {default.limit} bytes (default), divided among 3 tasks",
    ]


def test_a_batch_has_a_floor_and_a_ceiling_and_grows_for_wide_rows():
    assert [Budget(limit, 2).batch_bytes for limit in (1, 32 << 20, 1 << 40)] == [64 << 10, 1 << 20, 8 << 20]
    assert [Budget(1, 2).for_columns(count).batch_bytes for count in (32, 100)] == [64 << 10, 400 << 10]
