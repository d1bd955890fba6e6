"""The pages that recent conversations would reuse in their next turn, by address."""

from __future__ import annotations

from typing import NamedTuple

from rpds import HashTrieMap

from mirjax.persistent import SortedMap


class Conversations(NamedTuple):
    """Each conversation's last turn and addresses, the conversations by last turn, and keepers by address."""

    latest: HashTrieMap[str, tuple[int, tuple[bytes, ...]]] = HashTrieMap()
    order: SortedMap[int, str] = SortedMap()
    keepers: HashTrieMap[bytes, int] = HashTrieMap()
    turns: int = 0

    def addresses(self, context_key: str) -> tuple[bytes, ...]:
        return self.latest[context_key][1] if context_key in self.latest else ()

    def keep(self, context_key: str, addresses: tuple[bytes, ...]) -> Conversations:
        """Makes these the conversation's pages, and the conversation the most recent."""
        latest, order, keepers, turns = self.release(context_key)
        for address in addresses:
            keepers = keepers.insert(address, keepers.get(address, 0) + 1)
        latest = latest.insert(context_key, (turns, addresses))
        return Conversations(latest, order.insert(turns, context_key), keepers, turns + 1)

    def release(self, context_key: str) -> Conversations:
        if context_key not in self.latest:
            return self
        (turn, addresses), keepers = self.latest[context_key], self.keepers
        for address in addresses:
            keepers = keepers.insert(address, keepers[address] - 1) if keepers[address] > 1 else keepers.remove(address)
        return Conversations(self.latest.remove(context_key), self.order.remove(turn), keepers, self.turns)
