"""A cache for values that are derived from an unhashable object, such as an array."""

import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

ValueT = TypeVar("ValueT")


class IdentityCache(Generic[ValueT]):
    """Keeps values for as long as their owner exists. A value must not refer to its owner."""

    def __init__(self) -> None:
        self._entries_by_owner: dict[int, dict[Hashable, ValueT]] = {}

    def get_entries(self, owner: object) -> dict[Hashable, ValueT]:
        """Return the mutable entries of `owner`, which are empty at first."""
        if id(owner) not in self._entries_by_owner:
            self._entries_by_owner[id(owner)] = {}
            weakref.finalize(owner, self._entries_by_owner.pop, id(owner))
        return self._entries_by_owner[id(owner)]
