def devices() -> None:
    raise NotImplementedError
