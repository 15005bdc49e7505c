// A program as people write one: host code, the standard library, and kernels of every linkage.
#include <cstdio>
#include <numeric>

#define EACH const int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < 256)

static __constant__ float factor[1];

static __global__ void internal(float *y, const float *x) { EACH y[i] = factor[0] * x[i]; }

namespace { __global__ void anonymous(float *y, const float *x) { EACH y[i] = x[i]; } }

namespace ops {
__device__ __noinline__ float doubled(float x) { return 2 * x; }
template <float (*F)(float)> __global__ void mapped(float *y, const float *x) { EACH y[i] = F(y[i]); }
}

template <int SIGN, class T> __global__ void deduced(T *y, const T *x) { EACH y[i] *= SIGN; }

__global__ void overloaded(int *y, const int *x) { EACH y[i] = 0; }
__global__ void overloaded(float *y, const float *x) { EACH y[i] -= 2 * x[i]; }

__global__ void unassemblable() { asm volatile("no.such.instruction;"); }

int main() {
    float *y;
    cudaMalloc(&y, 2048);
    internal<<<2, 128>>>(y, y + 256);
    fprintf(stderr, "%d\n", std::gcd(4, 6));
}
