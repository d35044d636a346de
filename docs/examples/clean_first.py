"""A placement policy in Python. Run this file to check it, or pass its path as a policy."""

from collections.abc import Iterable

import twinmem


class CleanFirst(twinmem.PlacementPolicy):
    """Evicts what needs no copy before what does, and among those what is needed last."""

    def evict(self, request: twinmem.EvictionRequest) -> Iterable[int]:
        ranked = sorted(request.candidates, key=lambda tensor: (tensor.dirty, -tensor.next_use))
        return [tensor.id for tensor in ranked]


if __name__ == "__main__":
    for result in twinmem.check_policy(CleanFirst()):
        print(f"{result.scenario}: {twinmem.format_bytes(result.move_volume)} moved")
