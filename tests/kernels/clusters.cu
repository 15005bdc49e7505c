// Blocks that are resident together, in a cooperative grid or in clusters: sound kernels, and the usual mistakes.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;
#define KERNEL(name, ...) extern "C" __global__ void __VA_ARGS__ name(int *y, int *work, const int *x)
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
#define COUNT (gridDim.x * blockDim.x)

// y is x rotated by three blocks, plus 3. Each thread's shared and local memory must outlast the barriers.
template <class Sync> __device__ void rotate(int *y, int *work, const int *x, Sync sync) {
    __shared__ int kept[1024];
    volatile int own[2];
    kept[threadIdx.x] = own[x[INDEX] & 1] = INDEX;
    int value = x[INDEX];
    for (int step = 0; step < 3; step++) {
        work[INDEX] = value;
        sync(2 * step);
        value = work[(INDEX + blockDim.x) % COUNT] + 1;
        sync(2 * step + 1);
    }
    y[kept[threadIdx.x]] = value + own[x[INDEX] & 1] - INDEX;
}

KERNEL(grid_sync) { rotate(y, work, x, [](int) { cg::this_grid().sync(); }); }
KERNEL(grid_reads_early) { rotate(y, work, x, [](int which) { if (which != 2) cg::this_grid().sync(); }); }
KERNEL(grid_writes_early) { rotate(y, work, x, [](int which) { if (which != 3) cg::this_grid().sync(); }); }
KERNEL(grid_endless) { while (*(volatile int *)x) cg::this_grid().sync(); }

KERNEL(sum_by_two_warps) {
    auto tile = cg::tiled_partition<64>(cg::this_thread_block());
    y[INDEX] = cg::reduce(tile, cg::reduce(tile, x[INDEX], cg::plus<int>()) - x[INDEX], cg::greater<int>());
}

__device__ unsigned arrivals;
__device__ void meet() {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        unsigned goal = (atomicAdd(&arrivals, 1) / gridDim.x + 1) * gridDim.x;
        while (*(volatile unsigned *)&arrivals < goal) {}
    }
    __syncthreads();
}

KERNEL(own_barrier) { rotate(y, work, x, [](int) { meet(); }); }
KERNEL(own_reads_early) { rotate(y, work, x, [](int which) { if (which != 2) meet(); }); }

#if __CUDA_ARCH__ >= 900
enum Fault { NONE, NO_FIRST_SYNC, READS_EARLY, RELAXED, STORES_AFTER_ARRIVING, EXITS_EARLY, OWNER_EXITS, UNWRITTEN, NO_RANK, BEYOND };

// y is x rotated by one block within each cluster.
template <Fault fault> __device__ void read_next(int *y, const int *x) {
    __shared__ int tile[64];
    cg::cluster_group cluster = cg::this_cluster();
    unsigned rank = cluster.block_rank(), next = (rank + 1) % cluster.num_blocks();
    if (fault == READS_EARLY) tile[threadIdx.x] = 0, cluster.sync();
    if (fault == STORES_AFTER_ARRIVING) cluster.barrier_arrive();
    if (fault != UNWRITTEN) tile[threadIdx.x] = x[INDEX];
    if (fault == RELAXED) __cluster_barrier_arrive_relaxed();
    if (fault == RELAXED || fault == STORES_AFTER_ARRIVING) cluster.barrier_wait();
    else if (fault != NO_FIRST_SYNC && fault != READS_EARLY) cluster.sync();
    // Only the first rank reads, so the others are still there, or only the last, so they are not.
    if ((fault == EXITS_EARLY && rank != cluster.num_blocks() - 1) || (fault == OWNER_EXITS && rank != 0)) return;
    if (fault == OWNER_EXITS) next = 1;
    y[INDEX] = cluster.map_shared_rank(tile, fault == NO_RANK ? rank + 1 : next)[threadIdx.x + (fault == BEYOND)];
    if (fault != EXITS_EARLY && fault != OWNER_EXITS) cluster.sync();
}

KERNEL(pass_on) { read_next<NONE>(y, x); }
KERNEL(in_fours, __cluster_dims__(4, 1, 1)) { read_next<NONE>(y, x); }
KERNEL(at_most_two, __launch_bounds__(64, 1, 2)) { read_next<NONE>(y, x); }
KERNEL(no_first_sync) { read_next<NO_FIRST_SYNC>(y, x); }
KERNEL(reads_early) { read_next<READS_EARLY>(y, x); }
KERNEL(relaxed) { read_next<RELAXED>(y, x); }
KERNEL(stores_after_arriving) { read_next<STORES_AFTER_ARRIVING>(y, x); }
KERNEL(exits_early) { read_next<EXITS_EARLY>(y, x); }
KERNEL(owner_exits) { read_next<OWNER_EXITS>(y, x); }
KERNEL(unwritten) { read_next<UNWRITTEN>(y, x); }
KERNEL(no_rank) { read_next<NO_RANK>(y, x); }
KERNEL(beyond) { read_next<BEYOND>(y, x); }

KERNEL(never_arrives) {
    if (cg::this_cluster().block_rank() == 1 && threadIdx.x < 32) __syncthreads();
    else cg::this_cluster().sync();
}

// The same through global memory, or by storing to the other block.
KERNEL(pass_through_global) {
    cg::cluster_group cluster = cg::this_cluster();
    unsigned rank = cluster.block_rank(), next = (rank + 1) % cluster.num_blocks();
    work[INDEX] = x[INDEX];
    cluster.sync();
    y[INDEX] = work[INDEX + (next - rank) * blockDim.x];
}

KERNEL(pass_by_storing) {
    __shared__ int tile[64];
    cg::cluster_group cluster = cg::this_cluster();
    unsigned there, before = (cluster.block_rank() + cluster.num_blocks() - 1) % cluster.num_blocks();
    cluster.sync();
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"((unsigned)__cvta_generic_to_shared(tile + threadIdx.x)), "r"(before));
    asm volatile("st.shared::cluster.u32 [%0], %1; fence.acq_rel.cluster;" ::"r"(there), "r"(x[INDEX]) : "memory");
    __cluster_barrier_arrive_relaxed();
    cluster.barrier_wait();
    y[INDEX] = tile[threadIdx.x];
}

// Each cluster counts x in bins that are spread over its blocks. The last cluster to finish adds up all counts.
__device__ unsigned finished;
KERNEL(histogram) {
    __shared__ int bins[64];
    cg::cluster_group cluster = cg::this_cluster();
    unsigned bin_count = 64 * cluster.num_blocks(), bin = x[INDEX] % bin_count;
    bins[threadIdx.x] = 0;
    cluster.sync();
    atomicAdd(cluster.map_shared_rank(bins, bin / 64) + bin % 64, 1);
    cluster.sync();
    work[INDEX] = bins[threadIdx.x];
    cluster.sync();
    if (cluster.thread_rank() != 0) return;
    __threadfence();
    if (atomicAdd(&finished, cluster.num_blocks()) + cluster.num_blocks() == gridDim.x)
        for (unsigned at = 0; at < COUNT; at++) y[at % bin_count] += work[at];
}

KERNEL(places) {
    __shared__ int cell;
    cg::cluster_group cluster = cg::this_cluster();
    int *own = y + 8 * cg::this_grid().block_rank(), *last = cluster.map_shared_rank(&cell, cluster.num_blocks() - 1);
    own[0] = cluster.block_rank(), own[1] = cluster.num_blocks(), own[2] = cg::this_grid().cluster_rank();
    own[3] = cluster.block_index().y, own[4] = cluster.dim_blocks().x, own[5] = __clusterDimIsSpecified();
    own[6] = cluster.query_shared_rank(last), own[7] = __isShared(last) + 2 * __isClusterShared(last);
}
#endif
