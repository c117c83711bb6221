"""Numbers in sentences."""


def counted(number: int, noun: str) -> str:
    """`1 rank`, `2,048 ranks`, `3 processes`."""
    ending = "" if number == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}{ending}"
