// Kernels for checking the emulator and the transforms. Many are made to trap a transform that is too bold.
// All take the same arguments: n is 64, and s is 3, but the compiler cannot know that.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL(name) extern "C" __global__ void name(float *y, float *a, float *b, int n, int s)
#define T (blockIdx.x * blockDim.x + threadIdx.x)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

KERNEL(saxpy) { y[T] = 2 * a[T] + b[T]; }
KERNEL(quad) { int t = T; EACH(i, 4) y[4 * t + i] = a[4 * t + i] + b[4 * t + i]; }
KERNEL(quad_staged) {
    float v[8];
    EACH(i, 8) v[i] = a[8 * (size_t)T + i];
    EACH(i, 8) y[8 * (size_t)T + i] = v[i] * v[7 - i];
}
KERNEL(triple) { int t = T; EACH(i, 3) y[3 * t + i] = a[3 * t + i] - b[3 * t + i]; }
KERNEL(six) { int t = T; EACH(i, 6) y[6 * t + i] = a[6 * t + i] * 3; }
KERNEL(off_by_one) { int t = T; EACH(i, 4) y[4 * t + i + 1] = a[4 * t + i + 1]; }
KERNEL(unknown_offset) { int t = T; EACH(i, 4) y[4 * t + i + s] = a[4 * t + i + s]; }
KERNEL(unknown_stride) { int t = T; EACH(i, 2) y[s * t + i] = a[s * t + i]; }
KERNEL(byte_offset) {
    float *from = (float *)((char *)a + (size_t)s * 4);
    EACH(i, 4) y[4 * T + i] = from[4 * T + i];
}
KERNEL(store_between) {
    float *p = y + 4 * T, first = p[0];
    p[s - 2] = a[T];  // p[1]
    p[2] = first + p[1];
}
KERNEL(load_between) {
    float *p = y + 4 * T;
    p[0] = a[T];
    p[1] = p[s - 3] + 1;  // p[0]
}
KERNEL(running_sum) { int t = T; EACH(i, 7) y[8 * t + i + 1] = y[8 * t + i] + a[8 * t + i]; }
KERNEL(shift_along) { int t = T; EACH(i, 7) y[8 * t + i + 1] = a[8 * t + i] + 1; }  // a recurrence where y is a
KERNEL(chosen_pointer) {
    float *p = (T & 1 ? a : b + 1) + 4 * T;
    y[T] = p[0] + p[1] + p[2] + p[3];
}
KERNEL(odd_walk) {
    float sum = 0, *p = a + 16 * T;
#pragma unroll 1
    for (int i = 0; i < s; i++, p += 3) sum += p[0] * p[1];
    y[T] = sum;
}
KERNEL(even_walk) {
    float sum = 0, *p = a + 16 * T;
#pragma unroll 1
    for (int i = 0; i < s; i++, p += 4) sum += p[0] * p[1] + p[2] * p[3];
    y[T] = sum;
}
KERNEL(guarded_tail) { int t = T; EACH(i, 4) if (4 * t + i < n * s + 2) y[4 * t + i] = a[4 * t + i]; }
KERNEL(gather) { y[T] = a[(int)(fabsf(b[T]) * 100)] + a[(int)(fabsf(b[T]) * 100) + 1]; }
KERNEL(volatile_pair) {
    volatile float *v = a + 2 * T;
    y[2 * T] = v[0], y[2 * T + 1] = v[1];
}
KERNEL(vectors) {
    float4 u = ((float4 *)a)[T], v = ((float4 *)b)[T];
    ((float4 *)y)[T] = make_float4(u.x + v.w, u.y + v.z, u.z + v.y, u.w + v.x);
}
KERNEL(pairs) {
    float2 u = ((float2 *)a)[2 * T], v = ((float2 *)a)[2 * T + 1];
    ((float2 *)y)[2 * T] = v, ((float2 *)y)[2 * T + 1] = u;
}
KERNEL(vector_walk) {
    float sum = 0;
    for (int i = 0; i < s; i++) {
        float4 u = ((float4 *)a)[4 * T + i];
        sum += u.x * u.y + u.z * u.w;
    }
    y[T] = sum;
}
KERNEL(read_only) {
    float4 u = __ldg((float4 *)a + T);
    y[T] = u.x * u.w + __ldg(b + 2 * T) + __ldcg(b + 2 * T + 1);
}
KERNEL(doubles) {
    double *to = (double *)y + 2 * T;
    float2 u = ((float2 *)a)[T];
    to[0] = sqrt(fabs((double)u.x)) / 3, to[1] = fma((double)u.y, 1e-3, 1.0);
}
KERNEL(bytes) { EACH(i, 4) ((unsigned char *)y)[4 * T + i] = ((signed char *)a)[4 * T + 3 - i] >> 1; }
KERNEL(halves) {
    __half2 u = __floats2half2_rn(a[2 * T], a[2 * T + 1]), v = __hmul2(__hadd2(u, u), __float2half2_rn(b[T]));
    y[2 * T] = __low2float(v), y[2 * T + 1] = __half2float(__hmax(__high2half(v), __float2half(0)));
}
KERNEL(brains) { y[T] = __bfloat162float(__hmul(__float2bfloat16(a[T]), __float2bfloat16(b[T]))); }
KERNEL(integers) {
    unsigned u = __float_as_uint(a[T]), v = __float_as_uint(b[T]), *to = (unsigned *)y + 8 * T;
    to[0] = __popc(u) + __clz(v >> s), to[1] = __umulhi(u, v), to[2] = u / (v % 97 + 1), to[3] = (int)u % s;
    to[4] = __byte_perm(u, v, 0x4170), to[5] = __funnelshift_l(u, v, s), to[6] = __brev(u);
    to[7] = (unsigned long long)u * v / (n + s) >> 20;
}
KERNEL(functions) {
    float x = a[T], *to = y + 8 * T;
    to[0] = expf(x), to[1] = logf(x + 2), to[2] = sinf(10 * x), to[3] = tanhf(x), to[4] = rsqrtf(x + 2);
    to[5] = powf(x + 2, b[T]), to[6] = floorf(10 * x), to[7] = erff(x);
}
KERNEL(diverging) {
    int steps = 0;
    for (int value = T + 1; value != 1; steps++) value = value % 2 ? 3 * value + 1 : value / 2;
    y[T] = steps;
}
KERNEL(reverse_in_block) {
    __shared__ float staged[64];
    staged[threadIdx.x] = a[T];
    __syncthreads();
    y[T] = staged[63 - threadIdx.x];
}
KERNEL(through_a_barrier) {
    y[2 * T] = a[T];
    __syncthreads();
    y[2 * T + 1] = y[2 * (T ^ 63)];
}
KERNEL(warp_scan) {
    float sum = a[T];
    for (int step = 1; step < 32; step *= 2) {
        float lower = __shfl_up_sync(~0u, sum, step);
        if (threadIdx.x % 32 >= step) sum += lower;
    }
    y[T] = sum + __shfl_xor_sync(~0u, b[T], 5, 8);
}
KERNEL(votes) {
    unsigned mask = __ballot_sync(~0u, a[T] > 0);
    y[2 * T] = __popc(mask) + 100 * __any_sync(~0u, a[T] > 0.9f);
    y[2 * T + 1] = __syncthreads_count(b[T] > 0);
}
KERNEL(histogram) {
    __shared__ int bins[8];
    if (threadIdx.x < 8) bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&bins[(int)(fabsf(a[T]) * 8)], 1);
    __syncthreads();
    if (threadIdx.x < 8) atomicAdd(y + threadIdx.x, (float)bins[threadIdx.x]);
}
KERNEL(atomic_between) {
    float *p = y + 4 * T, first = p[0];
    atomicAdd(p + 1, a[T]);
    p[2] = first + p[1];
}
KERNEL(local_array) {
    float kept[8];
    EACH(i, 8) kept[i] = a[8 * T + i];
    y[T] = kept[(T + s) % 8];
}

__constant__ float weights[4] = {1, -2, 0.5f, 4};
__device__ float bias[2] = {10, 20};
KERNEL(variables) { y[T] = weights[T % 4] * a[T] + bias[T % 2]; }

struct Pair { float low, high; };
__device__ __noinline__ Pair ordered(const float *p) { return {fminf(p[0], p[1]), fmaxf(p[0], p[1])}; }
__device__ __noinline__ int fibonacci(int k) { return k < 2 ? k : fibonacci(k - 1) + fibonacci(k - 2); }
__device__ __noinline__ float negated(float x) { return -x; }
__device__ __noinline__ float squared(float x) { return x * x; }
__device__ float (*table[2])(float) = {negated, squared};
KERNEL(calls) {
    float own[2] = {a[T], b[T]};
    Pair pair = ordered(T % 2 ? own : a + 2 * T);
    y[2 * T] = pair.high - pair.low + fibonacci(T % 8), y[2 * T + 1] = table[T % 2](a[T]);
}
KERNEL(assembly) {
    float value;
    asm("{ .reg .pred p; .reg .f32 t; setp.gt.f32 p, %1, 0f00000000; add.f32 t, %1, %1; selp.f32 %0, t, %2, p; }"
        : "=f"(value) : "f"(a[2 * T]), "f"(a[2 * T + 1]));
    y[T] = value;
}
KERNEL(tile) {
    float *to = y + 16 * T, *left = a + 16 * T, *right = b + 16 * T;
    EACH(i, 4) EACH(j, 4) {
        float sum = 0;
        EACH(k, 4) sum += left[4 * i + k] * right[4 * k + j];
        to[4 * i + j] = sum;
    }
}
