from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpart._sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("1", 1), ("7b", 7), ("64m", 2**26), (" 2 GiB ", 2**31), ("512Mi", 2**29), ("0.5kb", 512), (9, 9)],
)
def test_sizes_parse(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "MB", "-1", "0", "1.5", "1,5GB", "1e3", "5 ib", "٣", "9" * 99, "9999PB"]
)
def test_bad_sizes_are_refused_by_name(text):
    with pytest.raises(ValueError, match="memory_limit"):
        parse_size(text, "memory_limit")


@given(st.lists(st.sampled_from([*"0159. -kKMgpib\n٣\u212a", "9" * 18]), max_size=6).map("".join) | st.text())
def test_any_text_is_a_size_in_range_or_is_refused_by_name(text):
    try:
        size = parse_size(text, "memory_limit")
    except ValueError as error:
        assert "memory_limit" in str(error)
    else:
        number = text.strip().lower().rstrip("kmgtpib ")
        assert 0 < size < 2**63
        assert size in [int(Fraction(number) * 1024**power) for power in range(6)]


@given(st.integers(1, 2**60))
def test_a_formatted_size_parses_to_about_itself(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
