/* y = 2 x, gone wrong in the way that FAULT names. */
#include <assert.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define none 0
#define syntax 1
#define compiler_hangs 2
#define hangs 3
#define segfault 4
#define later_crash 5
#define exits 6
#define floods 7
#define endless_flood 8
#define half 9
#define not_a_number 10
#define overrun 11
#define underrun 12
#define far_overrun 13
#define alters_input 14
#define works_once 15
#define accumulates 16
#define asserts 17
#define copies_too_many 18
#define adds_zero_beyond 19
#define undefined_function 20
#define daemon 21
#define kills_itself 22
#define slightly_off 23
#define reads_beyond 24
#define late_crash 25

#if FAULT == syntax
#error this config is no good
#elif FAULT == compiler_hangs
/* Two to the 40th empty expansions, in no memory. */
__asm__(".rept 1048576\n.rept 1048576\n.endr\n.endr");
#endif

void nowhere(void);

void twice(float *y, float *x) {
    static int calls;
    calls++;
    while (FAULT == hangs) sleep(1);
    while (FAULT == endless_flood) puts("and again");
    if (FAULT == segfault || (FAULT == later_crash && calls == 3)) *(volatile int *)8 = 1;
    if (FAULT == late_crash && calls == 30) abort();
    if (FAULT == exits) exit(0);
    if (FAULT == kills_itself) raise(SIGKILL);
    if (FAULT == works_once && calls > 1) return;
    assert(FAULT != asserts);
#if FAULT == undefined_function
    nowhere();
#endif
    for (int i = 0; FAULT == floods && i < 5000; i++) printf("%100d\n", i), fprintf(stderr, "%100d\n", i);
    if (FAULT == daemon && calls == 1 && fork() == 0) {
        setsid();
        for (;;) sleep(1);
    }

    volatile int count = FAULT == half ? N / 2 : FAULT == copies_too_many ? N + 1 : N, end = N, before = -1;
    for (int i = 0; i < count; i++) y[i] = FAULT == accumulates ? y[i] + 2 * x[i] : 2 * x[i];
    if (FAULT == not_a_number) y[7] = NAN;
    if (FAULT == slightly_off) y[7] += 0.01f;
    if (FAULT == overrun) y[end] = 0;
    if (FAULT == underrun) y[before] = 0;
    if (FAULT == far_overrun) y[end + 1000000] = 0;
    if (FAULT == adds_zero_beyond) y[end] += x[0] - x[0];
    if (FAULT == reads_beyond) y[0] += 0 * x[end];
    if (FAULT == alters_input) x[5] = 0;
    usleep(FAULT == none ? 1500 : 1000); /* so that any fault that went unnoticed would win */
}
