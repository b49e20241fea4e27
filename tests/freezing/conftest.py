from support.natives import flavour  # noqa: F401
