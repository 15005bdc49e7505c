// The textbook shared-memory SGEMM: two checked loads for each multiply, which is the most work for the emulator.
extern "C" __global__ void sgemm(const float *A, const float *B, float *C, int n) {
    __shared__ float a[16][16], b[16][16];
    const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int k = 0; k < n; k += 16) {
        a[y][x] = A[row * n + k + x], b[y][x] = B[(k + y) * n + column];
        __syncthreads();
        for (int step = 0; step < 16; step++) sum += a[y][step] * b[step][x];
        __syncthreads();
    }
    C[row * n + column] = sum;
}
