// y = gain * A x + bias, with each row's sum split among blocks. FAULT plants a mistake.
struct Problem {
    char unused;
    const float *a;
    struct { int rows, columns; } size;
    float gain;
};

__device__ float part_of_row(const Problem &p, const float *x, int row) {
    float sum = 0;
    for (int k = blockIdx.y; k < p.size.columns; k += gridDim.y) sum += p.a[row * p.size.columns + k] * x[k];
    return sum;
}

__global__ void whole(float *y, Problem p, const float *x, const float *bias) {
    y[threadIdx.x] = p.gain * part_of_row(p, x, threadIdx.x) + (bias ? bias[threadIdx.x] : 0);
}

// It adds to `parts`, and so needs it cleared.
__global__ void split(float *parts, Problem p, const float *x) {
    parts[(blockIdx.y + (FAULT == 1)) * p.size.rows + threadIdx.x] += part_of_row(p, x, threadIdx.x);
}

template <int SPLIT> __global__ void merge(float *y, const float *parts, float gain, const float *bias) {
    float sum = 0;
    for (int at = 0; at < SPLIT; at++) sum += parts[(at + (FAULT == 1)) * blockDim.x + threadIdx.x];
    y[threadIdx.x] = gain * sum + (bias ? bias[threadIdx.x] : 0);
}
