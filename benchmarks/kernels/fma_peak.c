/* Independent FMA chains on the widest vectors, with nothing else in the loop. Returns the FLOPs done. */
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__x86_64__)
#define CHAINS 12
#define KEEP(value) __asm__ volatile("" : "+v"(value))
#else
#define CHAINS 24
#define KEEP(value) __asm__ volatile("" : "+w"(value))
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));

double fma_chains(long steps, int threads) {
#pragma omp parallel num_threads(threads)
    {
        vector sums[CHAINS] = {0}, a = sums[0] + 0.5f, b = a;
        for (long step = 0; step < steps; step++) {
#pragma GCC unroll 24
            for (int chain = 0; chain < CHAINS; chain++) {
                KEEP(a); /* or the product would be computed once */
                sums[chain] += a * b;
                KEEP(sums[chain]);
            }
        }
    }
    return 2.0 * LANES * CHAINS * steps * threads;
}
