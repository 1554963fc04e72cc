"""Who holds each page of the KV cache, and which pages can be found again by their content."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def page_digest(before: bytes, tokens: bytes) -> bytes:
    """Names a full page. Its keys depend on all earlier tokens, so it takes the page before's digest."""
    return hashlib.blake2b(before + tokens, digest_size=16).digest()


class PagePool:
    """The KV cache's page allocator, and its prefix cache.

    Pages `0` to `size - 1` exist on the device. Once all are held, it grows `growth` times, up to `limit`.
    Without `keeps_pages`, a published page that nobody holds lasts only until `drop_released`.
    """

    def __init__(self, size: int, limit: int, keeps_pages: bool = True) -> None:
        self._keeps_pages = keeps_pages
        self.size, self.limit, self.growth = 0, limit, 2
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()  # Released while published, oldest first.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self.grow(size)

    @property
    def available(self) -> int:
        return self.limit - len(self._holders)

    @property
    def available_without_growing(self) -> int:
        return self.size - len(self._holders)

    def grow(self, size: int) -> None:
        size = max(self.size, min(size, self.limit))
        self._blank[:0] = reversed(range(self.size, size))
        self.size = size

    def take(self, count: int) -> list[int]:
        """Hold `count` pages to write to. That many must be available."""
        assert count <= self.available
        # Otherwise, which of the released pages are still there would depend on the pool's size.
        spared = 0 if self._keeps_pages else len(self._kept)
        while self.available_without_growing < count + spared and self.size < self.limit:
            self.grow(self.growth * self.size)
        while len(self._blank) < count:
            oldest, _ = self._kept.popitem(last=False)
            self.withdraw([oldest])
            self._blank.append(oldest)
        first = len(self._blank) - count
        pages = self._blank[first:][::-1]
        del self._blank[first:]
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The published pages of these digests, up to the first that has none."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(page in self._holders for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
            self._kept.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # So that a sequence loses its end before its start.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._digest_of:
                self._kept[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Let `find` give a held page, unless another has the same content."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def forget(self, digests: Iterable[bytes]) -> None:
        """Withdraw the pages that have these digests, whoever holds them."""
        self.withdraw([self._page_of[digest] for digest in digests if digest in self._page_of])

    def drop_released(self) -> None:
        if self._kept and not self._keeps_pages:
            self.withdraw(self._kept)
            self._blank += self._kept
            self._kept.clear()

    def forget_all(self) -> None:
        self._page_of.clear()
        self._digest_of.clear()
        self._blank += self._kept
        self._kept.clear()

    def withdraw(self, pages: Iterable[int]) -> None:
        """Undo `publish`."""
        for page in pages:
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
