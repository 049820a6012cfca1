"""Empties vLLM's prefix cache in a time that does not grow with it, and around running requests.

vLLM's own reset visits every block, and takes away those of running requests.
"""

import os
from typing import Any

_EPOCHS = "_crosscard_epochs"


def can_forget(scheduler: Any) -> bool:
    """Whether the pool's index is all that knows of its blocks."""
    manager = scheduler.kv_cache_manager
    pools = {each.block_pool for each in manager.coordinator.single_type_managers}
    others = scheduler.connector, getattr(scheduler, "aux_output_connector", None)
    return pools <= {manager.block_pool} and others == (None, None) and not manager.block_pool.enable_kv_cache_events


def forget(scheduler: Any) -> None:
    manager = scheduler.kv_cache_manager
    pool = manager.block_pool
    if _EPOCHS not in (index := vars(pool.cached_block_hash_to_block)):
        index[_EPOCHS] = _Epochs(pool)
    index[_EPOCHS].now += 1
    for request in scheduler.running:  # their later blocks rest on the old weights too, so none may ever be matched
        pool.evict_blocks({block for group in manager.get_block_ids(request.request_id) for block in group})
        request.cache_salt = os.urandom(16).hex()
        request.block_hashes[:] = [os.urandom(len(each)) for each in request.block_hashes]


class _Epochs:
    """Notes when each block was cached. One from an earlier epoch is evicted when a request would match it."""

    def __init__(self, pool: Any) -> None:
        index = pool.cached_block_hash_to_block
        self.now, self._of_block = 0, [0] * len(pool.blocks)
        self._evict, self._find, self._insert = pool.evict_blocks, index.get_one_block, index.insert
        index.get_one_block, index.insert = self.get_one_block, self.insert

    def insert(self, key: Any, block: Any) -> None:
        self._of_block[block.block_id] = self.now
        self._insert(key, block)

    def get_one_block(self, key: Any) -> Any:
        evicted = None
        while (block := self._find(key)) is not None and self._of_block[block.block_id] != self.now:
            if block is evicted:
                return None
            self._evict({(evicted := block).block_id})
        return block
