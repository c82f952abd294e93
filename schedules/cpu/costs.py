"""The parts of the cost model that all algorithms share. Times are in cycles of one core."""

from opsetc.schedules.options import Options


def streaming_cycles(options: Options, weights: float, passes: int, beside: float, compute: float) -> float:
    """What reading `weights` bytes `passes` times adds to `compute`, while `beside` other bytes want the cache too.

    The first pass comes from memory. Prefetching hides most of a pass, as long as its arithmetic takes longer.
    """
    costs, one_pass = options.cpu.costs, compute / passes
    from_memory = weights / costs.memory_bandwidth * options.threads**costs.memory_contention

    def stall(cycles: float, exposed: float) -> float:
        return max(cycles - costs.hidden_by_prefetch * one_pass, exposed * cycles)

    if weights + beside <= costs.l2_share_for_weights * options.cpu.l2_bytes:
        again = costs.exposed_from_l2 * weights / costs.l2_bandwidth
    else:
        again = stall(weights / costs.l3_bandwidth, costs.exposed_from_l3)
    return stall(from_memory, costs.exposed_from_memory) + (passes - 1) * again


def spilled_share(options: Options, working_set: float) -> float:
    """How much of that many bytes leaves the L2 cache, as a share of the cache."""
    return max(working_set / options.cpu.l2_bytes - options.cpu.costs.l2_share_without_spills, 0)


def in_parallel(cycles: float, tasks: int, options: Options, largest: float = 1) -> float:
    """The time that tasks with `cycles` in all take on the threads, if the `largest` is so many times their mean."""
    costs = options.cpu.costs
    cycles += costs.task * tasks
    if options.threads == 1 or tasks == 1:
        return cycles
    busiest = -(-tasks // options.threads) + costs.imbalance + costs.uneven_task * (largest - 1)
    return min(cycles / tasks * busiest + costs.launch, cycles + 1)
