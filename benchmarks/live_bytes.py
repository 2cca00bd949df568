"""Counts the bytes of tensor storages for as long as they live."""

import weakref


class LiveBytes:
    def __init__(self):
        super().__init__()  # It is mixed into torch's dispatch modes.
        self.storages = weakref.WeakSet()
        self.current = 0
        self.peak = 0

    def add(self, storage):
        if storage not in self.storages:
            self.storages.add(storage)
            self.current += storage.nbytes()
            self.peak = max(self.peak, self.current)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, nbytes):
        self.current -= nbytes

    def take_peak(self):
        """In GiB, since the last call."""
        peak = self.peak
        self.peak = self.current
        return peak / 2**30
