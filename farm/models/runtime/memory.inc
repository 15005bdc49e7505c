/* Memory on the host. */
#ifdef __linux__
#include <sys/mman.h>
#endif

static void *zeroed(size_t bytes) {
    void *memory = __builtin_malloc(bytes);
    return memory ? __builtin_memset(memory, 0, bytes) : NULL;
}

struct block { char *memory; size_t bytes; };

/* Aligned, and on huge pages where it fills some: weights stream through once a run. The arena is planned for the
 * largest sizes, so only the pages that a call touches may count. */
static char *large(uint64_t bytes, struct block *block) {
    const size_t huge = 2 << 20, unit = bytes >= 2 * huge ? huge : 512;
    if (bytes > SIZE_MAX - unit) return NULL;
    block->bytes = bytes + unit;
#ifdef __linux__
    char *memory = mmap(NULL, block->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    block->memory = memory == MAP_FAILED ? NULL : memory;
#else
    block->memory = __builtin_malloc(block->bytes);
#endif
    if (!block->memory) return NULL;
    char *start = block->memory + -(uintptr_t)block->memory % unit;
#ifdef MADV_HUGEPAGE
    if (unit == huge) madvise(start, bytes / huge * huge, MADV_HUGEPAGE);
#endif
    return start;
}

static void release(struct block *block) {
#ifdef __linux__
    if (block->memory) munmap(block->memory, block->bytes);
#else
    __builtin_free(block->memory);
#endif
    block->memory = NULL;
}
