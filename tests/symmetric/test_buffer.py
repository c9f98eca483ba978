import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.support.ranks import run_ranks, settle
from tests.symmetric.gather import gather, shards
from triton_ascend_port.runtime import preload
from triton_ascend_port.symmetric import LocalRank, host_barrier, memory, run_local
from triton_ascend_port.symmetric.group import Rendezvous, resolve_timeout


def write_to_the_next_rank(rank, world, device):
    with tap.SymmetricBuffer(100 * (rank + 1), device=device) as buffer:
        assert (buffer.rank, buffer.world, buffer.sizes) == (rank, world, (100, 200, 300))
        assert buffer.local.data_ptr() % 1024 == 0
        buffer.view((rank + 1) % world)[-1] = rank + 1
        settle(device)
        host_barrier(dist.group.WORLD)
        assert buffer.local.tolist() == [0] * (100 * rank + 99) + [(rank - 1) % world + 1]
        kept = buffer.view((rank + 1) % world)
    with pytest.raises(ValueError, match="closed"):
        buffer.peers()
    host_barrier(dist.group.WORLD)
    assert kept[-1].item() == rank + 1


@pytest.mark.ranks
def test_ranks_share_zeroed_memory_of_different_sizes(device):
    run_ranks(write_to_the_next_rank, 3, device)


def failed_creations(rank, world, device):
    with pytest.raises(MemoryError, match=r"need \d{16} bytes, but /dev/shm has \d+ free"):
        tap.SymmetricBuffer(10**15, device=device)
    with pytest.raises((ValueError, tap.CommunicationError)[rank], match="nbytes must be at least 0, got -1"):
        tap.SymmetricBuffer(rank - 1, device=device)
    tap.SymmetricBuffer(8, device=device)
    if rank == 0:
        with pytest.raises(tap.PeerTimeoutError, match=r"0.2 s waiting for rank 1 to make a window"):
            tap.SymmetricBuffer(8, device=device, timeout=0.2)


@pytest.mark.ranks
def test_creation_fails_on_every_rank_and_obeys_the_timeout():
    run_ranks(failed_creations, 2, torch.device("cpu"))


def test_a_view_of_a_peers_gpu_window_keeps_torchs_mapping(monkeypatch):
    """Only the allocation and the exchange of handles are stood in for, and they keep torch's signatures."""
    import torch.distributed._symmetric_memory as symm_mem

    class Mapping:
        def get_buffer(self, rank, sizes, dtype):
            return torch.full(sizes, rank, dtype=dtype)

    mappings = [Mapping()]
    alive, rendezvous = weakref.ref(mappings[0]), mock.create_autospec(symm_mem.rendezvous)
    rendezvous.side_effect = lambda *_: mappings.pop()
    allocator = SimpleNamespace(empty_strided_p2p=lambda size, stride, dtype, _: torch.ones(size, dtype=dtype))
    assert hasattr(symm_mem._SymmetricMemory, "empty_strided_p2p")
    monkeypatch.setattr(symm_mem, "_SymmetricMemory", allocator)
    monkeypatch.setattr(symm_mem, "rendezvous", rendezvous)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8, 8))

    group = mock.Mock(**{"rank.return_value": 0, "size.return_value": 2, "get_group_store.return_value": None})
    own, theirs = memory._map_gpu_memory(Rendezvous(group, 1), [2, 3], torch.device("cuda", 0))
    assert (own.tolist(), theirs.tolist()) == ([0, 0], [1, 1, 1])
    view = theirs[1:].detach()
    rendezvous.reset_mock()
    del own, theirs
    assert alive()
    del view
    assert not alive()


def test_ranks_as_threads(device):
    def rank_main(group):
        everyone = shards(3, 1500, 0, device)
        tap.prepare(group, window_bytes=1 << 20, device=device, timeout=60)
        if device.type == "cuda":
            with preload():
                gather(everyone[group.rank()], group)
        host_barrier(group)
        return gather(everyone[group.rank()], group)

    assert all(torch.equal(result, shards(3, 1500, 0, device)) for result in run_local(rank_main, 3, device))


def test_a_missing_process_group_is_explained():
    with pytest.raises(ValueError, match="init_process_group"):
        tap.SymmetricBuffer(8)


def test_the_timeout_comes_from_the_argument_then_the_environment(monkeypatch):
    monkeypatch.delenv("TRITON_ASCEND_PORT_TIMEOUT", raising=False)
    assert resolve_timeout(None) == 300
    monkeypatch.setenv("TRITON_ASCEND_PORT_TIMEOUT", " 1.5 ")
    assert (resolve_timeout(None), resolve_timeout(2)) == (1.5, 2)
    monkeypatch.setenv("TRITON_ASCEND_PORT_TIMEOUT", "10s")
    with pytest.raises(ValueError, match=r"TRITON_ASCEND_PORT_TIMEOUT must be .* seconds, got '10s'"):
        resolve_timeout(None)


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), "3"])
def test_a_timeout_that_never_or_always_expires_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive, finite number"):
        tap.SymmetricBuffer(8, LocalRank(0, 1), timeout=timeout)
