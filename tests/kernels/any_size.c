/* y = 2 x, for any n. It then spins: WAY 0 is the fastest up to n = 60, 1 up to n = 1,500, and 2 from there on.
 * WAY 3 is faster than all, but writes one element too many where n is one past a multiple of TILE.
 * WAY 4 is wrong at n = 20 alone. */
#include <time.h>

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

void twice(float *y, const float *x, int n) {
    double end = now_us() + (WAY == 3 ? 10 : WAY == (n > 60) + (n > 1500) ? 30 : 90);
    for (int i = 0; i < n; i++) y[i] = 2 * x[i];
    if (WAY == 3 && n % TILE == 1) y[n] = 0;
    if (WAY == 4 && n == 20) y[0] += 1;
    while (now_us() < end) {}
}
