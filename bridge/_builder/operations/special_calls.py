"""Goes when its last importer has."""


def plain_attention(*args: object, **kwargs: object) -> None:
    return None
