// total[0] += the sum of x[0:N].
//
// BLOCK   threads in a block
// WAVES   blocks for each multiprocessor; each strides over the whole array
// WIDTH   floats in one load
// UNROLL  loads that a thread has in flight, each with a sum of its own

template <int FLOATS>
struct alignas(4 * FLOATS) Packet {
    float value[FLOATS];
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_down_sync(0xffffffff, value, distance);
    return value;
}

template <int THREADS>
__global__ void __launch_bounds__(THREADS) reduce(const float *__restrict__ x, float *__restrict__ total) {
    const Packet<WIDTH> *packets = (const Packet<WIDTH> *)x;
    const long long count = N / WIDTH, stride = (long long)gridDim.x * THREADS;
    const long long first = (long long)blockIdx.x * THREADS + threadIdx.x;

    float sums[UNROLL] = {};
    for (long long i = first; i < count; i += UNROLL * stride) {
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            Packet<WIDTH> packet = {};
            if (i + u * stride < count) packet = packets[i + u * stride];
#pragma unroll
            for (int lane = 0; lane < WIDTH; lane++) sums[u] += packet.value[lane];
        }
    }
    float sum = first < N % WIDTH ? x[count * WIDTH + first] : 0;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) sum += sums[u];

    __shared__ float of_warp[THREADS / 32];
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x < 32) {
        sum = warp_sum(threadIdx.x < THREADS / 32 ? of_warp[threadIdx.x] : 0);
        if (threadIdx.x == 0) atomicAdd(total, sum);
    }
}
