"""Stand-ins for the arguments that TRL passes and an environment cannot know."""

from typing import Any, NoReturn

_REMEDIES = {
    "completion_ids": "environments see text, not tokens; pass tokenizer= to from_trl to have the text tokenized again",
    "environments": "only a function that names this argument gets it; declare a parameter `environments`",
    "trainer_state": "a task is scored alike at every step; use a curriculum, or give from_trl a trainer_state=",
}


class UnavailableError(RuntimeError):
    """A reward function used something that only TRL's trainer has."""


class Unavailable:
    """May be accepted and passed on, but any use of it is an error rather than a wrong number."""

    def __init__(self, name: str, uses: list[UnavailableError]) -> None:
        """Each error is also added to `uses`, in case the function catches it."""
        self._name, self._uses = name, uses

    def __repr__(self) -> str:
        return f"<no {self._name}>"

    def __getattr__(self, attribute: str) -> NoReturn:
        # Probes such as those of `copy` are not uses.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        self._uses.append(UnavailableError(f"`{self._name}` is not available: {_REMEDIES[self._name]}"))
        raise self._uses[-1]

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse
