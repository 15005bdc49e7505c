// y = 2 x, gone wrong in the way that FAULT names.
#define none 0
#define half 1
#define overrun 2
#define wild 3
#define misaligned 4
#define hangs 5
#define alters_input 6
#define races 7
#define reads_unwritten 8
#define deadlocks 9
#define asserts 10
#define shared_overrun 11
#define unsupported 12

__global__ void twice(float *y, float *x) {
    extern __shared__ float staged[];
    const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t, mirror = blockDim.x - 1 - t;
    if (FAULT != reads_unwritten) staged[mirror + (FAULT == shared_overrun)] = i < N ? x[i] : 0;
    if (FAULT == deadlocks && t < 32) asm volatile("bar.sync 1;");
    if (FAULT != races) __syncthreads();
    if (i < (FAULT == half ? N / 2 : N + (FAULT == overrun))) y[i] = 2 * staged[FAULT == races ? t : mirror];
    if (FAULT == wild) y[i + (1 << 28)] = 0;
    if (FAULT == misaligned && i == 0) *(volatile float *)((char *)y + 2 + blockIdx.y) = 0;
    if (FAULT == alters_input && i == 5) x[i] = 0;
    if (FAULT == unsupported) asm volatile("brkpt;");
    assert(FAULT != asserts);
    while (FAULT == hangs && *(volatile float *)x < 5) {}
}
