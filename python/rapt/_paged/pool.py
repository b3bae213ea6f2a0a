"""Which pages are in use, and by how many sequences."""

from collections.abc import Iterable


class Pool:
    def __init__(self, pages: int) -> None:
        self.holders = [0] * pages
        # Taken from the end, so a sequence's pages start out in the order of their addresses.
        self._free = list(reversed(range(pages)))

    def __len__(self) -> int:
        """How many pages are free."""
        return len(self._free)

    def next_pages(self, count: int) -> list[int]:
        """The pages that `take` would give."""
        return self._free[len(self._free) - count :][::-1]

    def take(self, count: int) -> None:
        self.share(self.next_pages(count))
        del self._free[len(self._free) - count :]

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                self._free.append(page)
