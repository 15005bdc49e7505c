// A small kernel in a file with a library's headers and host code. HEADER names the library's.
#include HEADER

template <int PER_THREAD> __global__ void twice(float *y, const float *x, int n) {
    const int first = (blockIdx.x * blockDim.x + threadIdx.x) * PER_THREAD;
#pragma unroll
    for (int i = first; i < first + PER_THREAD; i += INNER_STEP)
        for (int j = i; j < min(n, i + INNER_STEP); j++) y[j] = 2 * x[j];
}

void launch(float *y, const float *x, int n) { twice<4><<<(n + 511) / 512, 128>>>(y, x, n); }
