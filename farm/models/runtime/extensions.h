/* The instruction sets that kernels may be built for: the name by which to ask the CPU, and the compiler's macro. */
#if defined(__x86_64__) && __GNUC__ >= 11 /* other compilers cannot ask for these */
#define LATER_EXTENSIONS(X) X("f16c", __F16C__) X("lzcnt", __LZCNT__) X("movbe", __MOVBE__) X("avxvnni", __AVXVNNI__) \
    X("avx512bf16", __AVX512BF16__)
#else
#define LATER_EXTENSIONS(X)
#endif

#if defined(__x86_64__)
#define EXTENSIONS(X) X("avx512f", __AVX512F__) X("avx512vl", __AVX512VL__) X("avx512bw", __AVX512BW__) \
    X("avx512dq", __AVX512DQ__) X("avx512cd", __AVX512CD__) X("avx512vnni", __AVX512VNNI__) \
    X("avx512vbmi", __AVX512VBMI__) X("avx2", __AVX2__) X("avx", __AVX__) X("fma", __FMA__) X("bmi", __BMI__) \
    X("bmi2", __BMI2__) X("sse4.2", __SSE4_2__) X("sse4.1", __SSE4_1__) X("ssse3", __SSSE3__) X("popcnt", __POPCNT__) \
    LATER_EXTENSIONS(X)
#else
#define EXTENSIONS(X)
#endif
