/* As kernels.c, for 4 blocks of 256 threads. */
#include <stdint.h>
#define AT (int)(blockIdx.x * blockDim.x + threadIdx.x)
__device__ float block_max(float value) {
    __shared__ float part[256];
    __syncthreads();
    part[threadIdx.x] = value;
    for (int half = 128; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] = fmaxf(part[threadIdx.x], part[threadIdx.x + half]);
    }
    __syncthreads();
    return part[0];
}

__global__ void largest(float *y, const float *x) {
    float best = x[0];
    for (int i = threadIdx.x; i < N; i += 256) best = fmaxf(best, x[i]);
    best = block_max(best);
    if (AT == 0) *y = best;
}

__global__ void softmax(float *y, const float *x) {
    __shared__ float total;
    float top = x[0], sum = 0;
    if (threadIdx.x == 0) total = 0;
    for (int i = threadIdx.x; i < N; i += 256) top = fmaxf(top, x[i]);
    top = block_max(top);
    for (int i = threadIdx.x; i < N; i += 256) sum += expf(x[i] - top);
    atomicAdd(&total, sum);
    __syncthreads();
    if (AT < N) y[AT] = expf(x[AT] - top) / total;
}

__global__ void total(float *y, const float *x) {
    float sum = AT < N ? x[AT] : 0;
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) atomicAdd(y, sum);
}

__global__ void sigmoid(float *y, const float *x) {
    if (AT < N) y[AT] = 1 / (1 + expf(-x[AT]));
}

__global__ void shrink(float *y, const float *x) {
    if (AT < N) y[AT] = copysignf(fmaxf(fabsf(x[AT]) - 1.5f, 0), x[AT]);
}

__global__ void brighten(uint8_t *y, const uint8_t *x) {
    if (AT < N) y[AT] = min(x[AT] + 40, 255);
}

__global__ void counts(int32_t *y, const uint8_t *x) {
    if (AT < N) atomicAdd(y + x[AT], 1);
}

__global__ void squares(int32_t *y, const int16_t *x) {
    if (AT < N) y[AT] = x[AT] * x[AT];
}
