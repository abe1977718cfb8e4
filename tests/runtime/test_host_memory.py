import mmap

from trtbuild.runtime import host_memory


def test_each_shapes_memory_counts_once(monkeypatch):
    monkeypatch.setattr(host_memory, "BUDGET", 40 << 20)
    residue, kept = host_memory.Residue(), []

    def meet(shape):
        with residue.counting(shape):
            kept.append(mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE))
            kept[-1][:: mmap.PAGESIZE] = b"x" * (len(kept[-1]) // mmap.PAGESIZE)

    meet("a")
    meet("a")
    assert not residue.is_due("b")
    meet("b")
    assert (residue.is_due("a"), residue.is_due("c")) == (False, True)
