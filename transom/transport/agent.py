"""A NIXL agent that exposes this process's pools and reads from its peers'."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from transom.errors import SetupError
from transom.kernels.paged import allocations
from transom.kv.layout import Tier
from transom.transport import ucx
from transom.wire.status import NixlBackend, PoolMemory, RankMemory, Region, Transport
from transom.wire.work import Read

logger = logging.getLogger(__name__)

_PROGRESS_WAIT_MICROSECONDS = 100_000  # with NIXL's own wrapper this is 0, which spins a core while idle
_NEEDS = {
    "UCX": "Check the UCX_* variables.",
    "LIBFABRIC": "It needs an EFA device, libfabric and hwloc from AWS's EFA installer, and a GPU driver.",
}
TCP_REMEDY = (
    "Between machines or pods, give the workers RDMA devices. Between containers, share a PID namespace "
    "and the GPUs, for CUDA IPC. UCX_TLS, if set, must allow these."
)


class TransferError(Exception):
    def __init__(self, reason: str, *, stopped: bool) -> None:
        super().__init__(reason)
        self.stopped = stopped  # no more bytes can arrive


@dataclass(frozen=True)
class Peer:
    name: str
    heads: Mapping[Region, range]  # those that it and this rank both hold
    page_lists: Mapping[Region, int]
    on_gpu: bool
    begun: set[tuple[Tier, Region]] = field(default_factory=set)  # the kinds of read so far


class Agent:
    """Once one exists, the interpreter crashes on a normal exit, so its process must end with `os._exit`."""

    def __init__(
        self,
        name: str,
        pools: Mapping[Region, Tensor],
        host_pools: Mapping[Region, Tensor] | None = None,
        heads: Mapping[Region, range] | None = None,
        domain: int = 0,
        *,
        backend: NixlBackend = "UCX",
    ) -> None:
        """Reads may land in `host_pools` too. `heads` are those that the pools hold; by default, all."""
        self.device, self._backend = next(iter(pools.values())).device, backend
        self.needs_polling = _needs_polling(self.device, backend)
        self.transports: frozenset[Transport] = frozenset()  # replaced, not changed, as other threads read it
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        if backend == "UCX":
            ucx.configure(on_gpu=self.device.type == "cuda")
        else:  # with one provider on offer, NIXL cannot fall back to TCP unseen
            os.environ.setdefault("FI_PROVIDER", "efa")
        from nixl import _bindings as nixl

        self._nixl = nixl
        config = nixl.nixlAgentConfig()
        config.useProgThread = not self.needs_polling
        config.pthrDelay = _PROGRESS_WAIT_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(name, config)
        try:
            self._backends = [self._agent.createBackend(backend, {})]
        except Exception as error:  # NIXL's errors share no base class
            raise SetupError(f"--nixl-backend {backend} cannot start ({error}). {_NEEDS[backend]}") from error

        heads = {name: range(pool.shape[1]) for name, pool in pools.items()} | dict(heads or {})
        self.memory = self._register(name, domain, pools, heads)
        # Registered after the metadata was taken, so peers are not told of it.
        host = self._register(name, domain, host_pools or {}, heads)
        self._memories: dict[Tier, RankMemory] = {"device": self.memory, "host": host}
        self._own_page_lists: dict[tuple[Tier, Region, range], int] = {}

    def announce(self, *, on_loopback: bool) -> None:
        """Log what can be known before there is a peer."""
        offered = ucx.opened_components() if self._backend == "UCX" else [os.environ["FI_PROVIDER"]]
        logger.info(
            "NIXL: %s offers %s, and chooses at a peer's first read", self._backend, ", ".join(offered)
        )
        if self.device.type == "cuda" and not on_loopback and not {"ib", "efa"} & {*offered}:
            logger.warning("NIXL has no RDMA device, so KV from other machines and pods travels by TCP")

    def poll(self) -> None:
        """Advance this agent's reads and its peers' reads of it, as NIXL's own thread would."""
        self._agent.getNotifs({}, self._backends)

    def connect(self, memory: RankMemory) -> Peer:
        heads = {}
        for pool in get_args(Region):
            starts, stops = zip(memory.pool(pool).heads, self.memory.pool(pool).heads, strict=True)
            if memory.pool(pool).pages and (common := range(max(starts), min(stops))):
                heads[pool] = common
        try:
            self._agent.loadRemoteMD(memory.metadata)
            lists = {pool: self._page_list(memory.agent, memory, pool, span) for pool, span in heads.items()}
            return Peer(memory.agent, heads, lists, memory.gpu is not None)
        except Exception as error:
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
        if (read.tier, read.pool) in peer.begun:
            self._call(handle, self._agent.postXferReq, b"")
        else:
            self._post_first(peer, handle)
            peer.begun.add((read.tier, read.pool))
        return handle

    def is_done(self, handle: int) -> bool:
        """The handle is spent once this returns true or raises."""
        done: bool = self._call(handle, self._agent.getXferStatus) == self._nixl.NIXL_SUCCESS
        if done:
            self._agent.releaseXferReq(handle)
        return done

    def _post_first(self, peer: Peer, handle: int) -> None:
        """UCX tells of each kind of connection once, so silence means one that is already known."""
        memory: Literal["gpu", "host"] = "gpu" if peer.on_gpu else "host"
        if self._backend == "UCX":
            with ucx.noting_choices(self._note):
                self._call(handle, self._agent.postXferReq, b"")
        else:
            self._call(handle, self._agent.postXferReq, b"")
            self._note(Transport(memory, os.environ["FI_PROVIDER"]))
        if all(known.memory != memory for known in self.transports):  # its log is off, or goes elsewhere
            self._note(Transport(memory, "unknown"))

    def _note(self, transport: Transport) -> None:
        if transport in self.transports:
            return
        self.transports |= {transport}
        if transport.is_gpu_over_tcp:
            logger.warning(
                "NIXL reads peers' gpu memory by %s, which is slow. %s", transport.name, TCP_REMEDY
            )
        elif transport == ("gpu", "unknown"):
            logger.warning("UCX did not say how it reads GPU memory; unset UCX_LOG_FILE and UCX_PROTO_INFO")
        else:
            logger.info("NIXL reads peers' %s memory by %s", *transport)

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
        if regions := [(run.data_ptr(), run.nbytes, gpu or 0, "") for run in allocations(pools.values())]:
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment(gpu), regions), self._backends)
        described: dict[str, PoolMemory] = {key: _describe(pool, heads[key]) for key, pool in pools.items()}
        return RankMemory(domain, name, self._agent.getLocalMD(), gpu, backend=self._backend, **described)

    def _segment(self, gpu: int | None) -> object:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _page_list(self, agent: str, memory: RankMemory, name: Region, heads: range) -> int:
        """A descriptor for each page's `heads`, prepared once, so that a read names pages by number."""
        pool = memory.pool(name)
        head_bytes = pool.page_bytes // (pool.heads[1] - pool.heads[0])
        address = pool.address + (heads.start - pool.heads[0]) * head_bytes
        strided = np.array(
            [[address, len(heads) * head_bytes, memory.gpu or 0, pool.stride, pool.pages]], np.uint64
        )
        page_list: int = self._agent.prepXferDlist(agent, self._segment(memory.gpu), strided, self._backends)
        return page_list


def _needs_polling(device: torch.device, backend: NixlBackend) -> bool:
    """UCX's progress thread has no CUDA context, and crashes on a GPU copy's event (ai-dynamo/nixl#2102).

    A source has such copies too, when it stages pages for TCP. So on a GPU neither side has that thread.
    """
    return device.type == "cuda" and backend == "UCX"


def _describe(pool: Tensor, heads: range) -> PoolMemory:
    page_bytes, stride = (values * pool.element_size() for values in (pool.shape[1:].numel(), pool.stride(0)))
    return PoolMemory(pool.data_ptr(), len(pool), page_bytes, (heads.start, heads.stop), stride)
