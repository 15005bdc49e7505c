/* y = 2 x, in a known time: it spins for MICROSECONDS. */
#include <time.h>

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

void twice(float *y, const float *x) {
    double end = now_us() + MICROSECONDS;
    for (int i = 0; i < N; i++) y[i] = 2 * x[i];
    while (now_us() < end) {}
}
