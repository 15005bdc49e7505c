#pragma once
#include <stddef.h>

/* Every block is aligned to 64 bytes, and no more may be asked for. */
void *malloc(size_t bytes);
void *calloc(size_t count, size_t size);
void *aligned_alloc(size_t alignment, size_t bytes);
void free(void *memory);
_Noreturn void abort(void);

static inline int abs(int x) { return x < 0 ? -x : x; }
