"""Integer arithmetic for sizing tasks."""


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
