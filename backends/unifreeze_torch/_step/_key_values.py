"""Keeps transformers' models from storing keys and values, which only generation reads."""

from torch import nn


class WithoutKeyValues:
    """Within it, `use_cache` is False unless a call passes it.

    transformers keeps packed texts apart only in a call that has no cache. The setting is made
    in the configs, so it also reaches a model that lies within one of the user's.
    """

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        stock = (config for config in configs if hasattr(type(config), "from_pretrained"))
        self._configs = list({id(config): config for config in stock}.values())
        self._caching: list[dict[str, object]] = []

    def __enter__(self) -> None:
        if self._configs:
            self._caching = [vars(each) for each in self._configs if vars(each).get("use_cache")]
            self._set(False)

    def __exit__(self, *error: object) -> None:
        if self._caching:
            self._set(True)

    def _set(self, on: bool) -> None:
        for settings in self._caching:
            settings["use_cache"] = on
