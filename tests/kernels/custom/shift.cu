__global__ void shift(const float *x, long long rows, long long columns, long long by, float gain, float *y) {
    y[blockIdx.x * columns + (threadIdx.x + by + columns) % columns] = gain * x[blockIdx.x * columns + threadIdx.x];
}
