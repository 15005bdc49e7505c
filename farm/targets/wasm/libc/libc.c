/* As much of a C library as kernels need, for a module that imports nothing. Build it with -fno-builtin. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A kernel may bring its own version of any function. */
#define REPLACEABLE __attribute__((weak))

REPLACEABLE _Noreturn void abort(void) { __builtin_trap(); }

/* ---- Allocation: first fit, over blocks that follow each other. There are few, and they are large. ---- */

enum { LINE = 64, PAGE = 65536 };

typedef struct {
    _Alignas(LINE) size_t bytes; /* with this header */
    int is_free;
} block_t;

extern char __heap_base;
static uintptr_t heap_start, heap_end;

REPLACEABLE void *malloc(size_t wanted) {
    if (!heap_start) heap_start = heap_end = ((uintptr_t)&__heap_base + LINE - 1) / LINE * LINE;
    const uint64_t bytes = ((uint64_t)wanted + 2 * LINE - 1) / LINE * LINE;
    /* `start` is where the present run of free blocks began. One that reaches the end can grow. */
    uintptr_t start = heap_start, at = heap_start;
    while (at < heap_end && at - start < bytes) {
        const block_t *block = (block_t *)at;
        at += block->bytes;
        if (!block->is_free) start = at;
    }
    if (at - start < bytes) {
        const uint64_t end = start + bytes, pages = (end + PAGE - 1) / PAGE, present = __builtin_wasm_memory_size(0);
        if (end > UINT32_MAX || (pages > present && __builtin_wasm_memory_grow(0, pages - present) == SIZE_MAX)) return 0;
        heap_end = end;
    } else if (at - start > bytes) {
        *(block_t *)(start + (size_t)bytes) = (block_t){at - start - bytes, 1};
    }
    *(block_t *)start = (block_t){bytes, 0};
    return (block_t *)start + 1;
}

REPLACEABLE void free(void *memory) {
    if (memory) ((block_t *)memory - 1)->is_free = 1;
}

REPLACEABLE void *aligned_alloc(size_t alignment, size_t bytes) { return alignment <= LINE ? malloc(bytes) : 0; }

REPLACEABLE void *calloc(size_t count, size_t size) {
    size_t bytes;
    void *memory = __builtin_mul_overflow(count, size, &bytes) ? 0 : malloc(bytes);
    return memory ? memset(memory, 0, bytes) : 0;
}

/* ---- Bytes. These are loops, since a runtime leaves the module for each memory.copy, which short rows cannot afford. ---- */

typedef uint64_t chunk_t __attribute__((vector_size(16), aligned(1), may_alias));

static void *copy_upwards(char *to, const char *from, size_t bytes) {
    size_t at = 0;
    for (; bytes - at >= sizeof(chunk_t); at += sizeof(chunk_t)) *(chunk_t *)(to + at) = *(const chunk_t *)(from + at);
#pragma clang loop vectorize(disable) unroll(disable)
    for (; at < bytes; at++) to[at] = from[at];
    return to;
}

REPLACEABLE void *memcpy(void *restrict to, const void *restrict from, size_t bytes) { return copy_upwards(to, from, bytes); }

REPLACEABLE void *memmove(void *to, const void *from, size_t bytes) {
    if ((uintptr_t)to - (uintptr_t)from >= bytes) return copy_upwards(to, from, bytes);
    while (bytes--) ((char *)to)[bytes] = ((const char *)from)[bytes];
    return to;
}

REPLACEABLE void *memset(void *to, int byte, size_t bytes) {
    const uint64_t word = (uint8_t)byte * 0x0101010101010101;
    size_t at = 0;
    for (; bytes - at >= sizeof(chunk_t); at += sizeof(chunk_t)) *(chunk_t *)((char *)to + at) = (chunk_t){word, word};
#pragma clang loop vectorize(disable) unroll(disable)
    for (; at < bytes; at++) ((char *)to)[at] = byte;
    return to;
}

REPLACEABLE int memcmp(const void *a, const void *b, size_t bytes) {
    for (const uint8_t *x = a, *y = b; bytes--; x++, y++)
        if (*x != *y) return *x - *y;
    return 0;
}

/* The compiler calls this where it replaces a loop that sums 64-bit integers by a formula. */
REPLACEABLE __uint128_t __multi3(__uint128_t a, __uint128_t b) {
    const uint64_t x = a, y = b, x0 = (uint32_t)x, x1 = x >> 32, y0 = (uint32_t)y, y1 = y >> 32;
    const uint64_t middle = x1 * y0 + (x0 * y0 >> 32), carried = x0 * y1 + (uint32_t)middle;
    const uint64_t high = x1 * y1 + (middle >> 32) + (carried >> 32) + x * (uint64_t)(b >> 64) + (uint64_t)(a >> 64) * y;
    return (__uint128_t)high << 64 | x * y;
}

/* ---- Mathematics: plain series in double, good to a few units in the last place. ---- */

static const double LN2_HIGH = 0x1.62e42fefp-1, LN2_LOW = 7.440617110012397e-11;

typedef union {
    double value;
    int64_t bits;
} double_bits_t;

static double power_of_two(int n) { return (double_bits_t){.bits = (int64_t)(n + 1023) << 52}.value; }

/* With x = n ln 2 + r, it gives exp(r) - 1. */
static double reduced(double x, int *n) {
    *n = __builtin_rint(x * M_LOG2E);
    const double r = x - *n * LN2_HIGH - *n * LN2_LOW;
    double sum = 1;
#pragma unroll
    for (int k = 14; k > 1; k--) sum = 1 + sum * (r * (1.0 / k));
    return sum * r;
}

static double exponential(double x) {
    if (!(x < 710)) return x * INFINITY;
    if (x < -746) return 0;
    int n;
    const double y = reduced(x, &n) + 1;
    return y * power_of_two(n / 2) * power_of_two(n - n / 2); /* 2^n itself may be out of range */
}

static double exponential_less_one(double x) {
    if (!(__builtin_fabs(x) < 40)) return exponential(x) - 1;
    int n;
    const double y = reduced(x, &n), power = power_of_two(n);
    return y * power + (power - 1);
}

/* With x = 2^n m and m near 1, log(m) = 2 atanh(s) for s = (m - 1) / (m + 1). */
static double logarithm(double x) {
    if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x < 0 ? NAN : x;
    const int scale = x < 0x1p-1022 ? 54 : 0;
    const int64_t bits = (double_bits_t){x * power_of_two(scale)}.bits, n = (bits - 0x3fe6a09e667f3bcd) >> 52;
    const double m = (double_bits_t){.bits = bits - n * ((int64_t)1 << 52)}.value, s = (m - 1) / (m + 1);
    double sum = 0;
#pragma unroll
    for (int k = 23; k > 1; k -= 2) sum = (sum + 2.0 / k) * (s * s);
    return (n - scale) * LN2_HIGH + (2 * s + (sum * s + (n - scale) * LN2_LOW));
}

static double hyperbolic_tangent(double x) {
    const double y = exponential_less_one(-2 * __builtin_fabs(x));
    return __builtin_copysign(y / (y + 2), x);
}

/* 2 / sqrt(pi) exp(-x^2) (x + 2 x^3 / 3 + 4 x^5 / 15 + ...), in which no terms cancel. */
static double error_function(double x) {
    if (!(__builtin_fabs(x) < 6)) return x == x ? __builtin_copysign(1, x) : x;
    double sum = 1, term = 1;
    for (int k = 3; term > sum * 0x1p-54; k += 2) sum += term *= 2 * x * x / k;
    const double y = 1.1283791670955126 * x * exponential(-x * x) * sum;
    return __builtin_fabs(y) < 1 ? y : __builtin_copysign(1, x);
}

/* The bits of 2 / pi, after a word of zeros. */
static const uint64_t TWO_OVER_PI[] = {
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
    0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
    0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
    0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
};

/* With a positive x = n pi / 2 + r, it gives r and adds n to `*quarters`. Bits that give only whole turns are skipped. */
static double within_a_quarter(double x, int *quarters) {
    if (x < M_PI / 4) return x;
    const uint64_t bits = (double_bits_t){x}.bits, digits = (bits & 0xfffffffffffff) | (uint64_t)1 << 52;
    const int first = (int)(bits >> 52) - 1075 + 62, shift = first % 64;
    uint64_t word[3];
    for (int i = 0; i < 3; i++) word[i] = TWO_OVER_PI[first / 64 + i] << shift | TWO_OVER_PI[first / 64 + i + 1] >> 1 >> (63 - shift);
    const __uint128_t turns = ((__uint128_t)word[0] << 64 | word[1]) * digits + ((__uint128_t)word[2] * digits >> 64);
    const uint64_t high = turns >> 62, low = (uint64_t)turns << 2;
    *quarters += (int)(turns >> 126) + (int)(high >> 63);
    return ((int64_t)(high + (low >> 63)) + (int64_t)low * 0x1p-64) * (0x1p-65 * M_PI);
}

/* sin(x + quarters pi / 2), for x from 0. */
static double wave(double x, int quarters) {
    if (!(x < INFINITY)) return NAN;
    const double r = within_a_quarter(x, &quarters);
    double sum = 1;
    for (int k = 19 - quarters % 2; k > 1; k -= 2) sum = 1 - sum * (r * r / (k * (k - 1)));
    return (quarters & 2 ? -sum : sum) * (quarters % 2 ? 1 : r);
}

static double sine(double x) { return __builtin_copysign(1, x) * wave(__builtin_fabs(x), 0); }
static double cosine(double x) { return wave(__builtin_fabs(x), 1); }

/* Its error grows with the size of y log(x), to 2e-13 of the result. */
static double power(double x, double y) {
    const int is_whole = __builtin_trunc(y) == y, is_odd = is_whole && __builtin_trunc(y / 2) * 2 != y;
    if (x < 0 && x > -INFINITY && !is_whole) return NAN;
    const double size = y == 0 || __builtin_fabs(x) == 1 ? 1 : exponential(y * logarithm(__builtin_fabs(x)));
    return is_odd ? __builtin_copysign(size, x) : size;
}

REPLACEABLE double pow(double x, double y) { return power(x, y); }
REPLACEABLE float powf(float x, float y) { return power(x, y); }

#define IN_BOTH_WIDTHS(name, function)                      \
    REPLACEABLE double name(double x) { return function(x); } \
    REPLACEABLE float name##f(float x) { return function(x); }

IN_BOTH_WIDTHS(exp, exponential)
IN_BOTH_WIDTHS(expm1, exponential_less_one)
IN_BOTH_WIDTHS(log, logarithm)
IN_BOTH_WIDTHS(tanh, hyperbolic_tangent)
IN_BOTH_WIDTHS(erf, error_function)
IN_BOTH_WIDTHS(sin, sine)
IN_BOTH_WIDTHS(cos, cosine)

REPLACEABLE double fmin(double a, double b) { return a < b || b != b ? a : b; }
REPLACEABLE double fmax(double a, double b) { return a > b || b != b ? a : b; }
REPLACEABLE float fminf(float a, float b) { return a < b || b != b ? a : b; }
REPLACEABLE float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
