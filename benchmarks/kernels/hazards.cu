// y = 2 x, after a fault if HAZARD is 1, and after an endless wait if it is 2.
__global__ void twice(float *y, const float *x) {
    if (HAZARD == 1) y[1ll << 36] = 0;
    while (HAZARD == 2 && *(const volatile float *)x < 5) {}
    y[threadIdx.x] = 2 * x[threadIdx.x];
}
