"""Integer arithmetic for plans. Triton's `cdiv` and `next_power_of_2` cost microseconds a call on the host."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple


def next_power_of_2(count: int) -> int:
    """At least 1."""
    return 1 << max(count - 1, 0).bit_length()
