"""The container that loaders and evaluations return."""

from typing import Any


class Bunch(dict[str, Any]):
    """A dict whose keys are also attributes, like scikit-learn's, which may not be installed."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __dir__(self) -> list[str]:
        return list(self)
