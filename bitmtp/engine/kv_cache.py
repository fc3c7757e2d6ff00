"""Managing the paged KV cache: which pages are in use, which the prefix cache keeps, and how many there are."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from bitmtp.engine.request import RequestState
from bitmtp.engine.runner import Runner
from bitmtp.kernels.operands import PAGE, SCRATCH_PAGE

FIRST_SLOTS, HEADROOM, GROWTH = 4096, 1.125, 1.5  # each enlargement costs new graphs, so there are few


class PagePool:
    """Requests share the pages of a common prefix. A page that nobody uses keeps its content until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users: Counter[int] = Counter()
        self._free = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, size))  # in the order of eviction
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    def grow(self, size: int) -> None:
        self._free = OrderedDict.fromkeys([*range(self.size, size), *self._free])
        self.size = size

    def cached_prefix(self, hashes: Sequence[bytes]) -> list[int]:
        return [self._by_hash[found] for found in takewhile(self._by_hash.__contains__, hashes)]

    def allocate(self, count: int, prefix: Sequence[int] = ()) -> list[int] | None:
        """`count` pages that start with those of a cached `prefix`, or None if too few are free."""
        if count - sum(page in self._users for page in prefix) > len(self._free):
            return None
        for page in prefix:
            self._free.pop(page, None)
        pages = [*prefix, *(self._evict() for _ in range(count - len(prefix)))]
        self._users.update(pages)
        return pages

    def publish(self, pages: Sequence[int], hashes: Sequence[bytes]) -> None:
        """Offer pages to later requests. Only prefill's may be offered, as decoding rounds otherwise."""
        for page, found in zip(pages, hashes, strict=False):
            if found not in self._by_hash:
                self._by_hash[found], self._hash_of[page] = page, found

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix is no use without its start, so its end is evicted first
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of)

    def _evict(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._hash_of:
            del self._by_hash[self._hash_of.pop(page)]
        return page


class CacheManager:
    """Gives requests their pages, from a cache that grows on demand up to a budget."""

    def __init__(self, runner: Runner, budget: float | None) -> None:
        """`budget` is in bytes. By default it is what the device's memory can spare."""
        self.runner = runner
        self.max_size = 1 + (runner.free_pages() if budget is None else int(budget // runner.page_bytes))
        self.clear()

    def clear(self) -> None:
        self.pool = PagePool(len(self.runner.cache.tokens))

    def allocate(self, request: RequestState) -> bool:
        """All the pages that it may need, if they are free. It starts after those that the prefix cache has."""
        prefix = self.pool.cached_prefix(request.reusable_hashes)
        request.pages = self.pool.allocate(request.pages_needed, prefix) or []
        request.prefilled = len(prefix) * PAGE
        return bool(request.pages)

    def publish(self, request: RequestState, start: int, end: int) -> None:
        self.pool.publish(request.pages[start // PAGE : end // PAGE], request.page_hashes[start // PAGE : end // PAGE])

    def make_room(self, coming: Sequence[RequestState]) -> None:
        """Enlarge the cache for these requests, as far as the budget and the device's memory allow."""
        size, in_use = self.pool.size, self.pool.in_use
        shared = {found for request in coming for found in request.reusable_hashes}
        demand = in_use + len(shared) + sum(request.pages_needed - len(request.reusable_hashes) for request in coming)
        if demand < size or size == self.max_size:
            return
        held = size if in_use else 0  # running requests' pages are copied, so both caches must fit at once
        room = min(self.max_size, size + self.runner.free_pages()) - held
        if (larger := min(max(FIRST_SLOTS // PAGE + 1, int(HEADROOM * demand) + 1, int(GROWTH * size)), room)) > size:
            self.runner.resize_cache(larger, keep=bool(held))
            if held:
                self.pool.grow(larger)
            else:
                self.clear()


def no_room(request: RequestState, size: int) -> str:
    return (
        f"the request needs {request.pages_needed * PAGE:,} slots of KV cache, and there is room for "
        f"{(size - 1) * PAGE:,}: lower max_new_tokens, or raise cache_gb"
    )
