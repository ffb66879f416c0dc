"""Text formatting that the launcher, the status and the command line share."""


def format_count(item_count: int, noun: str) -> str:
    return f"{item_count:,} {noun}{'s' * (item_count != 1)}"
