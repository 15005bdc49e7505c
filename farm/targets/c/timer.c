/* The timing loop of the CPU runner. SIGNATURE and ARGUMENTS are defined for each kernel's argument types. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

typedef void (*kernel_t)(SIGNATURE);

typedef struct {
    char *start;
    size_t bytes;
    const char *original; /* if set, the contents that each call must find */
} buffer_t;

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

/* Removes a buffer from every level of cache. */
static void evict(const buffer_t *buffer) {
    for (size_t at = 0; at < buffer->bytes; at += 64) {
        char *line = buffer->start + at;
#if defined(__CLFLUSHOPT__)
        __asm__ volatile("clflushopt %0" : "+m"(*line));
#elif defined(__x86_64__)
        __asm__ volatile("clflush %0" : "+m"(*line));
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" : : "r"(line) : "memory");
#else
#error "the CPU runner supports x86-64 and AArch64"
#endif
    }
#if defined(__x86_64__)
    __asm__ volatile("mfence" ::: "memory");
#else
    __asm__ volatile("dsb ish" ::: "memory");
#endif
}

/* Nanoseconds for `calls` calls back to back. */
int64_t time_batch(kernel_t kernel, void **slots, int64_t calls) {
    int64_t start = now_ns();
    for (int64_t call = 0; call < calls; call++) kernel(ARGUMENTS);
    return now_ns() - start;
}

/* The same, but before each call, and off the clock, buffers are restored and, if `cold`, evicted. */
int64_t time_each(kernel_t kernel, void **slots, int64_t calls, const buffer_t *buffers, int count, int cold) {
    int64_t total = 0;
    for (int64_t call = 0; call < calls; call++) {
        for (const buffer_t *buffer = buffers; buffer < buffers + count; buffer++) {
            if (buffer->original) memcpy(buffer->start, buffer->original, buffer->bytes);
            if (cold) evict(buffer);
        }
        total += time_batch(kernel, slots, 1);
    }
    return total;
}
