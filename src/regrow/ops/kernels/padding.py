"""The padding of rows to whole vectors, which the torch definitions share."""


def padded(count: int, multiple: int = 32) -> int:
    """The default suits every processor's Vector, so that checkpoints move between machines."""
    return -(-count // multiple) * multiple
