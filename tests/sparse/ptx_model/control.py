"""Branches and barriers."""

from .memory import Fault, MBarrier, require
from .warp import implements


def at_once():
    """A condition that only lets other warps have a turn."""
    return True


@implements("setmaxnreg", "fence", "prefetch", "branchtargets")
def ignore(warp, modifiers, operands):
    pass


@implements("ret")
def finish(warp, modifiers, operands):
    warp.finished = True


@implements("trap")
def trap(warp, modifiers, operands):
    raise Fault("trap")


@implements("bra")
def branch(warp, modifiers, operands):
    require(warp.active.all(), "divergent branch")
    warp.counter = warp.program.launch.kernel.target(operands[0], warp.counter)


@implements("brx")
def branch_by_index(warp, modifiers, operands):
    kernel = warp.program.launch.kernel
    table = kernel.code[kernel.target(operands[1], warp.counter)].operands
    warp.counter = kernel.target(table[warp.uniform(warp.raw(operands[0]))], warp.counter)


@implements("griddepcontrol")
def wait_for_previous_kernel(warp, modifiers, operands):
    warp.may_touch_global |= modifiers == ["wait"]


@implements("bar", "barrier")
def named_barrier(warp, modifiers, operands):
    if modifiers[0] == "warp":
        return None
    name, waiting = warp.uniform(warp.raw(operands[0])), warp.program.waiting
    threads = int(operands[1]) if len(operands) > 1 else warp.program.launch.kernel.threads
    company = waiting.setdefault(name, [])
    company.append(warp)
    if 32 * len(company) == threads:
        del waiting[name]
    return lambda: 32 * len(company) == threads


@implements("mbarrier")
def memory_barrier(warp, modifiers, operands):
    shared, action = warp.program.shared, modifiers[0]
    address = warp.uniform(warp.address(next(each for each in operands if each[0] == "[")))
    require(address % 8 == 0 and 0 <= address - 1024 <= shared.size - 8, "mbarrier outside shared memory")
    if action == "init":
        shared.barriers[address] = MBarrier(warp.uniform(warp.raw(operands[1])))
    elif action == "inval":
        del shared.barriers[address]
    elif action == "arrive":
        bytes_due = warp.uniform(warp.raw(operands[2])) if "expect_tx" in modifiers else 0
        for _ in range(warp.active.sum()):
            shared.barrier(address).update(1, bytes_due)
    else:  # a try_wait that sleeps until it succeeds, as the hardware's may
        barrier, parity = shared.barrier(address), warp.uniform(warp.raw(operands[2]))
        warp.put(operands[0], 1, "pred")
        return lambda: barrier.parity != parity
    return at_once
