"""Division that rounds up."""


def ceil_div(total: int, each: int) -> int:
    """How many parts of size `each` it takes to hold `total`."""
    return (total + each - 1) // each


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
