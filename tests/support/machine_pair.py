"""Two machines, and the engine's part in handing requests from one to the other."""

import dataclasses

from mirjax import scheduler
from mirjax.scheduler import Phase
from mirjax.types.request import Role
from support.machine_device import GARBAGE


@dataclasses.dataclass
class Link:
    """A hand-over: the request's id on the prefill side, and how many of its pages have been copied."""

    theirs: int
    copied: int = 0


class Pair:
    """`decode` has every request, and `prefill` those that it is asked for. Each side has its own ids and clock.

    Attributes:
        links: The hand-overs under way, by the request's id on the decode side.
        copies: The pages that were copied for each request, by that id too.
    """

    def __init__(self, decode, prefill):
        self.decode, self.prefill, self.paths = decode, prefill, decode.paths
        self.links, self.copies, self._abandoned = {}, {}, set()

    def submit(self, prompt, max_tokens=4, **fields):
        return self.decode.submit(prompt, max_tokens, role=Role.DECODE, **fields)

    def relay(self, pages=None, tell=True):
        """Takes every hand-over on, by at most so many `pages`. With no `tell`, the prefill side hears of no end."""
        for request_id, link in list(self.links.items()):
            if self.decode.phase_of(request_id) is not Phase.RECEIVING:
                self.paths["left_while_receiving"] += 1
                self._unlink(request_id, tell)
            elif link.theirs in self.prefill.ended:
                self.decode.recompute(request_id)
                self._unlink(request_id, tell)
            elif self._can_pull(link) and self._copy(request_id, link, pages):
                self._receive(request_id, link)
                self._unlink(request_id, tell, pulled=True)
        # Going by events, as the engine does, shows up one that is missing or comes twice.
        while self.decode.asking:
            if self.decode.phase_of(request_id := self.decode.asking.popleft()) is Phase.RECEIVING:
                assert request_id not in self.copies, "a request is handed over twice"
                self.copies[request_id] = 0
                self.links[request_id] = Link(self.prefill.submit_for(self.decode, request_id))

    def sever(self):
        """The link breaks, and leaves rubbish in every page that it was to fill. Only the decode side knows."""
        for request_id in list(self.links):
            if self.decode.phase_of(request_id) is Phase.RECEIVING:
                for number, place in self._lacking(request_id):
                    self._fill(request_id, number, place, [GARBAGE] * self.decode.config.page_size)
                self.paths["severed"] += 1
            self.decode.recompute(request_id)
            self._unlink(request_id, tell=False)

    def step(self, overlap=False, pages=None):
        plans = self.decode.step(overlap), self.prefill.step(overlap)
        self.relay(pages)
        return plans

    def drain(self, overlap=False):
        """Steps until both sides are empty. Only a request that was abandoned may have to wait for its lease."""
        sides = self.decode, self.prefill
        patience = 200 + 40 * sum(each.limit for side in sides for each in side.state.requests.values())
        while self.links or any(side.state.requests or side.flights for side in sides):
            before = [(side.state.counters, side.state.running, len(side.flights)) for side in sides], len(self.copies)
            moved = any(plan.has_work for plan in self.step(overlap))
            after = [(side.state.counters, side.state.running, len(side.flights)) for side in sides], len(self.copies)
            if not moved and before == after:
                assert self._abandoned & set(self.prefill.state.running), "each side waits for the other"
                self.prefill.now = max(self.prefill.now, scheduler.waits_until(self.prefill.state))
            patience -= 1
            assert patience, "the requests never finish"
        for side in sides:
            side.drain()

    def _can_pull(self, link):
        return link.theirs in self.prefill.prefilled and self.decode.sound and self.prefill.sound

    def _unlink(self, request_id, tell, pulled=False):
        link = self.links.pop(request_id)
        self.paths["half_copied"] += link.copied > 0 and not pulled and request_id not in self.decode.ended
        if not tell:
            self._abandoned.add(link.theirs)
        elif pulled:
            self.prefill.let_go(link.theirs)
        else:
            self.prefill.cancel([link.theirs])

    def _lacking(self, request_id):
        state = self.decode.state.requests[request_id]
        by_pool = state.table.lacking(self.decode.config.pools, len(state.tokens))
        return [(number, place) for number, places in enumerate(by_pool) for place in places]

    def _copy(self, request_id, link, most):
        """Returns whether every page is there."""
        lacking = self._lacking(request_id)
        for number, place in lacking[link.copied :][:most]:
            page = _page(self.prefill, link.theirs, number, place)
            assert self.prefill.state.cache.pools[number].source_of(page) == page, "a page is pulled before its move"
            self._fill(request_id, number, place, list(self.prefill.device.memories[number][page]))
            link.copied += 1
        self.copies[request_id] = link.copied
        return link.copied == len(lacking)

    def _fill(self, request_id, number, place, content):
        pool, page = self.decode.state.cache.pools[number], _page(self.decode, request_id, number, place)
        assert pool.ref_counts[page] == 1, "a shared page is filled"
        assert page not in pool.prefixes.addresses, "a published page is filled"
        assert all(page not in move for move in pool.sources.items()), "a page is filled before its move"
        self.decode.device.memories[number][page] = content

    def _receive(self, request_id, link):
        theirs = self.prefill.state.requests[link.theirs].table.windows
        own = self.decode.state.requests[request_id].table
        self.paths.update(handover=1, skipped_pages=max(own.num_computed_tokens, own.read_only) > 0)
        self.paths["handover_after_replay"] += theirs.first_key > 0
        self.decode.device.read[request_id] |= self.prefill.device.read[link.theirs]
        self.decode.receive(request_id, theirs, self.prefill.prefilled[link.theirs])


def _page(machine, request_id, number, place):
    return int(machine.state.requests[request_id].table.pages_by_pool(machine.config.pools)[number][place])
