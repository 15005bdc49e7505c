/* y = 2 x, after a sleep that is short for one config alone. Some configs are broken, each in a known way. */
#include <stdlib.h>
#include <time.h>

#if X % 41 == 5
#error this config is meant not to build
#endif

void twice(float *y, const float *x) {
    nanosleep(&(struct timespec){0, X == N ? 50000 : 6000000 + X}, 0);
    if (X % 41 == 7) abort();
    for (int i = 0; i < N; i++) y[i] = (X % 41 == 9 ? 3 : 2) * x[i];
}
