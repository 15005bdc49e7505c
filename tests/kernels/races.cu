// Kernels whose blocks share global memory. x holds 1, 2, 3...; y and work start as zeros.
// Those that sum leave the sum of x[0:gridDim.x] in y[0].
#include <cuda/atomic>

#define KERNEL(name) extern "C" __global__ void name(int *y, int *work, const int *x)
#define FIRST_THREAD if (threadIdx.x == 0)
#define BLOCK blockIdx.x
#define GLOBAL_THREAD (blockIdx.x * blockDim.x + threadIdx.x)
using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

template <class Fence>
__device__ void last_block(int *y, int *work, const int *x, Fence fence) {
    __shared__ bool is_last;
    if (threadIdx.x == 33) work[1 + BLOCK] = x[BLOCK];
    __syncthreads();
    FIRST_THREAD {
        fence();
        is_last = atomicAdd(work, 1) == gridDim.x - 1;
    }
    __syncthreads();
    if (!is_last) return;
    for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) atomicAdd(y, work[1 + i]);
    FIRST_THREAD work[0] = 0;
}

__device__ void chain(int *y, int *work, const int *x, cuda::memory_order loading, cuda::memory_order storing) {
    FIRST_THREAD while (Flag(*work).load(loading) != BLOCK) {}
    __syncthreads();
    if (threadIdx.x == 40) *y += x[BLOCK];
    __syncthreads();
    FIRST_THREAD Flag(*work).store(BLOCK + 1, storing);
}

// Sound.

KERNEL(atomic_sum) { FIRST_THREAD atomicAdd(y, x[BLOCK]); }
KERNEL(last_block_sum) { last_block(y, work, x, [] { __threadfence(); }); }
KERNEL(chained_sum) { chain(y, work, x, cuda::memory_order_acquire, cuda::memory_order_release); }

KERNEL(volatile_chained_sum) {
    volatile int *turn = work, *sum = y;
    FIRST_THREAD {
        while (*turn != BLOCK) {}
        *sum += x[BLOCK];
        __threadfence();
        *turn = BLOCK + 1;
    }
}

KERNEL(locked_sum) {
    if (threadIdx.x % 32) return;
    while (atomicCAS(work, 0, 1)) {}
    *y += threadIdx.x ? x[BLOCK] - 1 : 1;
    __threadfence();
    atomicExch(work, 0);
}

KERNEL(swapped_sum) {
    FIRST_THREAD for (int old = *y, seen; (seen = atomicCAS(y, old, old + x[BLOCK])) != old;) old = seen;
}

KERNEL(same_value) { *work = 7, __syncwarp(), y[GLOBAL_THREAD] = *work; }
KERNEL(peeked_maximum) { if (x[GLOBAL_THREAD] > *y) atomicMax(y, x[GLOBAL_THREAD]); }
KERNEL(interleaved_bytes) { y[1 + GLOBAL_THREAD + gridDim.x * 16] = 1, ((char *)y)[threadIdx.x * gridDim.x + BLOCK] += 1; }

KERNEL(after_a_barrier) {
    work[GLOBAL_THREAD] = x[GLOBAL_THREAD];
    __syncthreads();
    y[GLOBAL_THREAD] = work[GLOBAL_THREAD ^ 32];
}

// Threads beyond the edge read the last element, and throw it away.
KERNEL(clamped) {
    int value = ((volatile int *)y)[min(GLOBAL_THREAD, 99)];
    if (GLOBAL_THREAD < 100) y[GLOBAL_THREAD] = value + x[GLOBAL_THREAD];
}

// Racing.

KERNEL(plain_sum) { FIRST_THREAD *y += x[BLOCK]; }
KERNEL(plain_minimum) { FIRST_THREAD if (-x[BLOCK] < *y) *y = -x[BLOCK]; }
KERNEL(volatile_sum) { FIRST_THREAD *(volatile int *)y += x[BLOCK]; }
KERNEL(block_scoped_sum) { FIRST_THREAD atomicAdd_block(y, x[BLOCK]); }
KERNEL(last_block_unfenced) { last_block(y, work, x, [] {}); }
KERNEL(last_block_narrowly_fenced) { last_block(y, work, x, [] { __threadfence_block(); }); }
KERNEL(relaxed_chain) { chain(y, work, x, cuda::memory_order_acquire, cuda::memory_order_relaxed); }
KERNEL(overlapping_tiles) { y[BLOCK * 63 + threadIdx.x] = BLOCK + 1; }
KERNEL(shift_in_place) { FIRST_THREAD y[BLOCK] = y[BLOCK + 1] + 1; }
KERNEL(split_sum) { y[BLOCK % 343 * 64 + threadIdx.x] += x[BLOCK]; }
KERNEL(sum_in_a_block) { y[BLOCK] += x[GLOBAL_THREAD]; }

KERNEL(zeroed_by_the_first_block) {
    if (GLOBAL_THREAD == 0) *y = 0;
    __syncthreads();
    atomicAdd(y, 1);
}

KERNEL(sum_read_too_early) {
    FIRST_THREAD atomicAdd(work, x[BLOCK]);
    __syncthreads();
    y[GLOBAL_THREAD] = *work;
}

KERNEL(one_scratch_for_all) {
    work[threadIdx.x] = x[GLOBAL_THREAD];
    __syncthreads();
    y[GLOBAL_THREAD] = work[threadIdx.x ^ 1];
}

// No race, but the last thread's neighbour was never written. Neither a NaN nor a zero there would show.
KERNEL(unwritten_maximum) {
    __shared__ float tile[65];
    tile[threadIdx.x] = x[GLOBAL_THREAD];
    __syncthreads();
    y[GLOBAL_THREAD] = fmaxf(tile[threadIdx.x], tile[threadIdx.x + 1]);
}

KERNEL(waits_in_vain) {
    FIRST_THREAD {
        while (BLOCK == 5 && Flag(work[6]).load(cuda::memory_order_acquire) == 0) {}
        Flag(work[BLOCK]).store(1, cuda::memory_order_release);
    }
}
