"""A range of pages in one memory. Each page is free, held by requests, or idle with contents worth keeping."""

from __future__ import annotations

from typing import NamedTuple

from rpds import HashTrieMap, List

from mirjax.persistent import SortedMap, record

# Whether a conversation keeps the page, its rank if the pool has a `Ranking`, and when it was last used, which no two
# pages share. The least is evicted first.
Age = tuple[bool, *tuple[float, ...]]


@record
class Tier(NamedTuple):
    """The pages `start` to `stop`. Those from `untouched` on were never used, so a new tier costs nothing."""

    start: int
    stop: int
    untouched: int
    returned: List[int] = List()
    holders: HashTrieMap[int, int] = HashTrieMap()
    idle: SortedMap[Age, int] = SortedMap()
    ages: HashTrieMap[int, Age] = HashTrieMap()

    @staticmethod
    def empty(start: int, size: int) -> Tier:
        return Tier(start, start + size, start)

    @property
    def free(self) -> int:
        return self.stop - self.untouched + len(self.returned)

    def take(self) -> tuple[Tier, int]:
        """A free page, held once."""
        if self.returned:
            page = self.returned.first  # type: ignore[attr-defined]
            return self._replace(returned=self.returned.drop_first(), holders=self.holders.insert(page, 1)), page
        page = self.untouched
        assert page < self.stop, "no page is free"
        return self._replace(untouched=page + 1, holders=self.holders.insert(page, 1)), page

    def hold(self, page: int) -> Tier:
        """Adds a holder to a page that is held or idle."""
        holders = self.holders.insert(page, self.holders.get(page, 0) + 1)
        if page in self.ages:
            return self._replace(holders=holders, idle=self.idle.remove(self.ages[page]), ages=self.ages.remove(page))
        return self._replace(holders=holders)

    def release(self, page: int, age: Age | None) -> Tier:
        """Removes a holder. After the last, the page is idle with this age, or free with none."""
        if others := self.holders[page] - 1:
            return self._replace(holders=self.holders.insert(page, others))
        holders = self.holders.remove(page)
        if age is None:
            return self._replace(holders=holders, returned=self.returned.push_front(page))
        return self._replace(holders=holders, idle=self.idle.insert(age, page), ages=self.ages.insert(page, age))

    def set_age(self, page: int, age: Age | None) -> Tier:
        """Moves an idle page in the order of eviction, or frees it. A held page is left as it is."""
        if (before := self.ages.get(page)) is None:
            return self
        idle = self.idle.remove(before)
        if age is None:
            return self._replace(returned=self.returned.push_front(page), idle=idle, ages=self.ages.remove(page))
        return self._replace(idle=idle.insert(age, page), ages=self.ages.insert(page, age))
