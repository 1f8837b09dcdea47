"""Wording that error messages share."""


def approximately(count: float) -> str:
    """A count for a message. It may be too large for a float.

    >>> approximately(2**20), approximately(2**100)
    ('1,048,576', 'over 1e30')
    """
    return f"{int(count):,}" if count < 1e15 else f"over 1e{len(str(int(min(count, 1e300)))) - 1}"
