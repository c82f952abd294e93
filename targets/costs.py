"""What a CPU's cost model charges for the work that templates count. Times are in cycles of one core.

The defaults were fitted by hand on Zen 5. Another CPU replaces those that it knows better.
"""

from dataclasses import dataclass, field

FIXED = {"is_fitted": False}  # for a fact about networks, and for a threshold, which decides what kernels there are


@dataclass(frozen=True)
class CpuCosts:
    # Threads
    launch: float = 1500  # to hand a kernel to the other threads and wait for them
    task: float = 30
    imbalance: float = 0.05  # of one more task, since threads never run quite evenly
    uneven_task: float = 0.9  # of what the largest task has beyond the mean, how much the other threads wait for

    # Memory. Bandwidths are what one core can stream, in bytes a cycle, rounded down to suit older cores.
    l2_bandwidth: float = 32
    l3_bandwidth: float = 16
    memory_bandwidth: float = 8
    memory_contention: float = 0.6  # each core's share of the bandwidth falls by the threads to this power
    hidden_by_prefetch: float = 0.8  # of the arithmetic's time, how much of streaming it can hide
    exposed_from_memory: float = 0.35  # of streaming's time, how much is never hidden
    exposed_from_l3: float = 0.2
    exposed_from_l2: float = 0.05
    # Of the L2 cache, what can be filled before each starts to leave it.
    l2_share_for_weights: float = field(default=0.75, metadata=FIXED)
    l2_share_for_rows: float = field(default=0.7, metadata=FIXED)
    l2_share_for_lines: float = field(default=0.6, metadata=FIXED)
    l2_share_without_spills: float = field(default=0.5, metadata=FIXED)
    exposed_rereads: float = 0.4  # of the time to read a block of inputs again for another panel

    # One step of a register tile, beyond its busiest unit. These favour tiles that load less for their arithmetic.
    step: float = 0.2
    left_load: float = 0.04
    paired_left_load: float = 0.15  # with all four units busy, loads compete for dispatch
    right_load: float = 0.2

    # Direct GEMMs
    tile: float = 20
    row_pointer_axis: float = 3  # to find a row's pixel, for each spatial axis
    padding_test: float = 2
    pointer_steps: float = field(default=4, metadata=FIXED)  # of a tile that working out its rows' pointers is worth
    requantise: float = 4  # for one vector of results
    exposed_epilogue: float = 0.3  # of one that runs between the next tile's steps
    overlap_test: float = 0.01  # for each term
    quantise_byte: float = 0.06  # into blocks of i16
    quantise_block: float = 6
    scale_block: float = 1.5  # for one vector of sums
    unzip_vector: float = 0.5  # to put the sums of a matrix instruction back in rows
    unpack_vector: float = 1.5  # from packed weights to f32
    unpack_quad: float = 0.4  # or to bytes
    totals_in_memory: float = 0.12  # for each step of a vector of sums, whose scaled total has no register
    copy_pixel: float = 4
    copy_channel: float = 1 / 16

    # Paired products: copying and scaling a row, and scaling its results back
    pair_row: float = 30
    pair_run: float = 4  # of adjacent inputs
    pair_vector: float = 4
    pair_result: float = 1.5
    pair_l2_read: float = 0.17  # for a vector of weights, if a chunk of them does not stay in the L1 cache
    pair_block: float = 25  # what a row's block of i16 needs beyond quantising

    # Winograd; the transforms are for one vector of channels
    winograd_tile: float = 12
    winograd_l2_reads: float = 1.5  # over the time at full bandwidth, when each register tile reads its weights from L2
    input_point: float = 4.5
    thin_input: float = 2.5  # such vectors more, for an input that fills under half of one
    output_point: float = 3
    weight_point: float = 3.6  # if weights are transformed in cache
    chunk_vector: float = 1  # and then, to take up a vector of sums again
    transform: float = 30
    stride_phase: float = 0.15  # how much dearer each further phase makes the input transform

    # Skipping zeros
    # The densities are those of networks, not of CPUs. Trained ones leave 20 to 60% of their activations above zero.
    # The share of inputs above zero. It depends on the model and not on the CPU, so only tuning can count on less.
    density: float = field(default=0.62, metadata=FIXED)  # 0.2 to 0.8
    late_density: float = field(default=0.35, metadata=FIXED)
    window_density: float = field(default=0.75, metadata=FIXED)  # before a kernel of several taps
    sparse_step: float = 0.8
    list_element: float = 0.8
    misprediction: float = 16  # at the end of each list
    sparse_spill: float = 0.5  # the slowdown for each L2 cache's worth of lists that spills

    # Depthwise layers, for one vector of channels
    window_line: float = 3
    window_load: float = 0.2
    window_output: float = 2
    window_pressure: float = 0.06  # times the square of the outputs in registers
    # The multiply-adds in a tile of several lines, which are all written out. Longer code is slower on Zen 5.
    window_steps: float = field(default=200, metadata=FIXED)
    window_order: float = 2  # for an output, if channels go in blocks through what is not in cache, or the reverse

    # Line buffering, as shares of the arithmetic's time
    band_start: float = 0.1
    band_spill: float = 0.3
    strip: float = 0.005
