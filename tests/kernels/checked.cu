// y = 2 x. MODE 1 lacks its bounds check, 2 is wrong, and 3 is excluded.
extern "C" __global__ void twice(float *y, const float *x) {
    static_assert(MODE != 3, "no such mode");
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < N || MODE == 1)
        y[at] = (MODE == 2 ? 3 : 2) * x[at];
}
