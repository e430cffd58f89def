"""A NIXL agent that exposes this process's pools and reads from its peers'."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from torch import Tensor

from transom.kv.layout import Tier
from transom.scheduler.step import Read
from transom.wire.messages import PoolMemory, RankMemory, Region

_PROGRESS_WAIT_MICROSECONDS = 100_000  # with NIXL's own wrapper this is 0, which spins a core while idle


class TransferError(Exception):
    def __init__(self, reason: str, *, stopped: bool) -> None:
        super().__init__(reason)
        self.stopped = stopped  # no more bytes can arrive


@dataclass(frozen=True)
class Peer:
    name: str
    heads: Mapping[Region, range]  # those that it and this rank both hold
    page_lists: Mapping[Region, int]


class Agent:
    """Once one exists, the interpreter crashes on a normal exit, so its process must end with `os._exit`."""

    def __init__(
        self,
        name: str,
        pools: Mapping[Region, Tensor],
        host_pools: Mapping[Region, Tensor] | None = None,
        heads: Mapping[Region, range] | None = None,
        domain: int = 0,
    ) -> None:
        """Reads may land in `host_pools` too. `heads` are those that the pools hold; by default, all."""
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        from nixl import _bindings as nixl

        self._nixl = nixl
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_WAIT_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(name, config)
        self._backends = [self._agent.createBackend("UCX", {})]

        heads = {name: range(pool.shape[1]) for name, pool in pools.items()} | dict(heads or {})
        self.memory = self._register(name, domain, pools, heads)
        # Registered after the metadata was taken, so peers are not told of it.
        host = self._register(name, domain, host_pools or {}, heads)
        self._memories: dict[Tier, RankMemory] = {"device": self.memory, "host": host}
        self._own_page_lists: dict[tuple[Tier, Region, range], int] = {}

    def connect(self, memory: RankMemory) -> Peer:
        heads = {}
        for pool in get_args(Region):
            starts, stops = zip(memory.pool(pool).heads, self.memory.pool(pool).heads, strict=True)
            if memory.pool(pool).pages and (common := range(max(starts), min(stops))):
                heads[pool] = common
        try:
            self._agent.loadRemoteMD(memory.metadata)
            lists = {pool: self._page_list(memory.agent, memory, pool, span) for pool, span in heads.items()}
            return Peer(memory.agent, heads, lists)
        except Exception as error:  # NIXL's errors share no base class
            raise TransferError(f"NIXL cannot connect: {error}", stopped=True) from error

    def disconnect(self, peer: Peer) -> None:
        """The peer must have no transfer in progress."""
        for page_list in peer.page_lists.values():
            self._agent.releasedDlistH(page_list)
        try:
            self._agent.invalidateRemoteMD(peer.name)
        except self._nixl.nixlNotFoundError:
            return  # NIXL drops a disconnected peer by itself

    def start_read(self, peer: Peer, read: Read) -> int:
        """Return a handle for `is_done`. This can block for as long as a local copy takes."""
        local, remote = np.array(read.local_pages, np.int32), np.array(read.remote_pages, np.int32)
        if (place := (read.tier, read.pool, peer.heads[read.pool])) not in self._own_page_lists:
            own = self._memories[read.tier]
            self._own_page_lists[place] = self._page_list(self._nixl.NIXL_INIT_AGENT, own, *place[1:])
        ours, theirs = self._own_page_lists[place], peer.page_lists[read.pool]
        try:
            handle: int = self._agent.makeXferReq(
                *(self._nixl.NIXL_READ, ours, local, theirs, remote),
                *(b"", self._backends, False),
            )
        except Exception as error:
            raise TransferError(f"NIXL refused the read: {error}", stopped=True) from error
        self._call(handle, self._agent.postXferReq, b"")
        return handle

    def is_done(self, handle: int) -> bool:
        """The handle is spent once this returns true or raises."""
        done: bool = self._call(handle, self._agent.getXferStatus) == self._nixl.NIXL_SUCCESS
        if done:
            self._agent.releaseXferReq(handle)
        return done

    def _call(self, handle: int, function: Any, *arguments: object) -> object:
        try:
            return function(handle, *arguments)
        except (self._nixl.nixlRemoteDisconnectError, self._nixl.nixlNotFoundError) as error:
            # Not found: another transfer met the disconnection first, and NIXL dropped the peer.
            self._agent.releaseXferReq(handle)
            raise TransferError("NIXL lost its connection", stopped=True) from error
        except Exception as error:
            raise TransferError(f"NIXL reported {error}", stopped=False) from error

    def _register(
        self, name: str, domain: int, pools: Mapping[Region, Tensor], heads: Mapping[Region, range]
    ) -> RankMemory:
        gpu = next((pool.device.index for pool in pools.values() if pool.is_cuda), None)
        if regions := [
            (pool.data_ptr(), pool.nbytes, gpu or 0, "") for pool in pools.values() if pool.nbytes
        ]:
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment(gpu), regions), self._backends)
        described: dict[str, PoolMemory] = {key: _describe(pool, heads[key]) for key, pool in pools.items()}
        return RankMemory(domain, name, self._agent.getLocalMD(), gpu, **described)

    def _segment(self, gpu: int | None) -> object:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _page_list(self, agent: str, memory: RankMemory, name: Region, heads: range) -> int:
        """A descriptor for each page's `heads`, prepared once, so that a read names pages by number."""
        pool = memory.pool(name)
        head_bytes = pool.page_bytes // (pool.heads[1] - pool.heads[0])
        address = pool.address + (heads.start - pool.heads[0]) * head_bytes
        strided = np.array(
            [[address, len(heads) * head_bytes, memory.gpu or 0, pool.page_bytes, pool.pages]], np.uint64
        )
        page_list: int = self._agent.prepXferDlist(agent, self._segment(memory.gpu), strided, self._backends)
        return page_list


def _describe(pool: Tensor, heads: range) -> PoolMemory:
    return PoolMemory(
        pool.data_ptr(), len(pool), pool.stride(0) * pool.element_size(), (heads.start, heads.stop)
    )
