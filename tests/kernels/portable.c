/* y = scale * x reversed within each block of 32, and count += step. It is C for wasm, OpenCL C and Metal in one.
 * FAULT picks a way to get it wrong. */
#define none 0
#define past_the_end 1
#define alters_input 2
#define leaves_one_out 3
#define endless 4
#define no_barrier 5
#define one_skips_the_barrier 6
#define misspelt 7

#if defined(__wasm__)
void reverse(float *y, float *x, int *count, float scale, long long step) {
    for (int i = 0; i < N; i++) {
        const float value = x[i ^ 31];
#else
#if defined(__OPENCL_VERSION__)
#define WAIT barrier(CLK_LOCAL_MEM_FENCE)
__kernel void reverse(__global float *y, __global float *x, __global int *count, float scale, long step, __local float *tile) {
    const int i = get_global_id(0);
#else
#include <metal_stdlib>
#define WAIT threadgroup_barrier(metal::mem_flags::mem_threadgroup)
kernel void reverse(device float *y, device float *x, device int *count [[buffer(2)]], constant long &step [[buffer(4)]],
                    constant float &scale [[buffer(3)]], uint i [[thread_position_in_grid]]) {
    threadgroup float tile[32];
#endif
    {
        tile[i % 32] = x[i];
        if (FAULT != no_barrier && (FAULT != one_skips_the_barrier || i != 40)) WAIT;
        const float value = tile[31 - i % 32];
#endif
        if (FAULT != leaves_one_out || i != 5) y[i] = scale * value;
        count[i] += step;
        if (FAULT == past_the_end && i == 0) y[N] = 0;
        if (FAULT == alters_input && i == N - 1) x[0] = 9;
        for (volatile int spin = FAULT == endless; spin;) {}
#if FAULT == misspelt
        no_such_name = 1;
#endif
    }
}
