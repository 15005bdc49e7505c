// y = 2 x. MODE 1 lacks its bounds check, 2 is wrong, 3 is excluded, and 4 needs too much shared memory.
extern "C" __global__ void twice(float *y, const float *x) {
    static_assert(MODE != 3, "no such mode");
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < N || MODE == 1)
        y[at] = (MODE == 2 ? 3 : 2) * x[at];
#if MODE == 4
    __shared__ volatile float tile[20000];
    tile[at] = tile[at + 1];
#endif
}
