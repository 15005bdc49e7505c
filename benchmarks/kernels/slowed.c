/* Another kernel's `work`, made to take SLOWDOWN percent longer than it does, however fast the machine is just then. */
#include <time.h>

#include KERNEL

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

void slowed(float *out, const float *a, const float *b) {
    void (*volatile apart)(float *, const float *, const float *) = work;
    double start = now();
    apart(out, a, b);
    double end = start + (now() - start) * (1 + SLOWDOWN / 100.0);
    while (now() < end) {}
}
