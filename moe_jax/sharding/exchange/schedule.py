"""Chooses the exchange's hops, buffers, chunks and spare experts, from shapes and devices alone."""

import dataclasses
import math
import os
import re

import jax

from moe_jax.errors import require
from moe_jax.kernels.devices import current_device, is_absent
from moe_jax.routing import Groups
from moe_jax.sharding.exchange.hops import AllGather, AllToAll, Hop, Peers
from moe_jax.sharding.layout import Layout
from moe_jax.sharding.mesh import Names, across_slices, without

SLACK = 1.25
"""A buffer's size, over what even routing would put in it."""
MOST_CHUNKS, MOST_SPARE_EXPERTS = 4, 3
# By default. Each pair is for links inside a host, and for those between hosts.
ROWS_PER_CHUNK = 4096, 512
"""For each expert. Every chunk reads the matrices, writes their gradient and pads a tile."""
ROWS_PER_LOAN = 2**17, 2**20
"""A device's assignments from which copying an expert costs little beside them."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """For one device's `tokens`, which each have `k` choices, and `mean_k` experts on average."""

    layout: Layout
    tokens: int
    k: int
    mean_k: int
    num_experts: int
    groups: Groups | None = None
    at_once: bool = False
    """Gather all tokens, with room for any load."""

    @property
    def devices(self) -> int:
        return self.layout.size(self.layout.expert)

    @property
    def tensor_axes(self) -> Names:
        """Those that split each expert's width, and so need the same rows."""
        return without(self.layout.tensor, self.layout.expert)

    @property
    def assignments(self) -> int:
        """A device's share."""
        return self.tokens * self.mean_k * self.layout.size(self._gathering_axes)

    @property
    def _gathering_axes(self) -> Names:
        return () if self.layout.shares_tokens else self.tensor_axes

    @property
    def per_host(self) -> int:
        """How many neighbours along the expert axes share a host, as `make_mesh` lays them out."""
        sizes, count = self.layout.mesh.shape, 1
        spans = across_slices(sizes, _count_hosts(self.layout))
        for name in reversed(self.layout.expert):
            count *= sizes[name] // spans[name]
            if spans[name] > 1:
                break
        return count

    @property
    def chunks(self) -> int:
        if self.at_once or self.devices == 1:
            return 1
        rows = self.assignments * self.devices // self.num_experts
        usual = min(max(rows // ROWS_PER_CHUNK[self.per_host < self.devices], 1), MOST_CHUNKS)
        return min(self.layout.exchange.chunks or usual, self.tokens)

    @property
    def chunk_size(self) -> int:
        return -(-self.tokens // self.chunks)

    @property
    def spare_experts(self) -> int:
        if self.at_once or self.devices == 1:
            return 0
        if (given := self.layout.exchange.spare_experts) is not None:
            return given
        distances = (2**step for step in range(MOST_SPARE_EXPERTS) if 2**step < self.devices)
        return sum(self.assignments >= ROWS_PER_LOAN[far >= self.per_host] for far in distances)

    def hops(self, own_experts: int) -> tuple[Hop, ...]:
        """Between hosts, to the device in the same place there; then inside that host."""
        axes, devices = self.layout.expert, self.devices
        per_host = devices if self.at_once else self.per_host
        hops: list[Hop] = []
        rows = self.chunk_size
        for peers in Peers(axes, devices // per_host, per_host), Peers(axes, per_host):
            if peers.size == 1:
                continue
            # Of a chunk's tokens, those that this device sends or passes on to each peer.
            parts, between_hosts = devices // peers.stride, peers.size * peers.stride > per_host
            share = self._visits(parts) * parts / peers.size
            # The slow links are worth packing for, unless nearly every token takes each.
            if self.at_once or (share > 0.9 if between_hosts else devices <= 2 * self.k):
                hop: Hop = AllGather(peers)
            else:
                mean, ragged = self.chunk_size * share, self._is_ragged(between_hosts)
                slab = min(_with_slack(mean), rows)
                hop = AllToAll(peers, own_experts * peers.stride, slab, ragged, min(mean / slab, 1))
            hops.append(hop)
            rows = hop.arriving(rows)
        if widths := self._gathering_axes:
            if hops == [AllGather(Peers(axes, devices))]:  # One collective does both.
                hops, widths = [], axes + widths
            hops.append(AllGather(Peers(widths, self.layout.size(widths))))
        return tuple(hops)

    def room(self, hops: tuple[Hop, ...]) -> tuple[int, bool]:
        """The most assignments that a device takes in a round, and whether any load then fits."""
        rows = everything = self.chunk_size
        for hop in hops:
            rows, everything = hop.arriving(rows), hop.peers.size * everything
        room = _with_slack(self.assignments / self.chunks)
        if self.at_once or (rows == everything and 2 * room > rows * self.k):
            return rows * self.k, True
        return min(room, rows * self.k), False

    def _visits(self, parts: int) -> float:
        """Under even routing, the share of tokens with an expert in one of so many equal parts."""
        total, k = self.num_experts, min(self.mean_k, self.num_experts)
        share = _any_of(total // parts, total, k)
        if groups := self.groups:  # Group-limited routing bounds it.
            overlapped = math.ceil((groups.count + parts - math.gcd(groups.count, parts)) / parts)
            share = min(share, _any_of(overlapped, groups.count, groups.keep))
        return share

    def _is_ragged(self, between_hosts: bool) -> bool:
        platform = current_device().platform
        if (given := self.layout.exchange.ragged) is not None:
            require(not given or platform != "cpu", "a CPU has no ragged exchange: unset ragged")
            return given
        if platform == "cpu" or not between_hosts:
            return platform != "cpu"
        # Without a flag XLA refuses, once it runs. Its fallback stalls the host meanwhile.
        allows = r"ragged_all_to_all_\w*(fallback|device_kernel)(=true|\s|$)"
        return platform != "tpu" and bool(re.search(allows, os.environ.get("XLA_FLAGS", "")))


def _any_of(some: int, total: int, drawn: int) -> float:
    """The chance that a draw without replacement has any of them."""
    return 1 - math.comb(total - some, drawn) / math.comb(total, drawn)


def _count_hosts(layout: Layout) -> int:
    devices, size = layout.mesh.size, layout.exchange.host_size
    if size is None:
        slices = [getattr(device, "slice_index", 0) for device in jax.devices()]
        return 1 if is_absent() else len(set(slices[:devices]))
    require(
        size >= devices or devices % size == 0,
        f"exchange.host_size ({size}) must divide the mesh's {devices} devices",
    )
    return max(devices // size, 1)


def _with_slack(mean: float) -> int:
    """A small count also varies by chance."""
    return math.ceil(max(SLACK * mean, mean + 3 * math.sqrt(mean)))
