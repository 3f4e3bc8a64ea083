"""Names that must not collide."""


def unused_name(stem: str, taken: set[str]) -> str:
    candidates = [stem, *(f"{stem[:56]}-{number}" for number in range(2, len(taken) + 3))]
    return next(name for name in candidates if name not in taken)
