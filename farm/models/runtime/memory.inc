/* Memory on the host. */
#ifdef __linux__
#include <sys/mman.h>
#endif

static void *zeroed(size_t bytes) {
    void *memory = __builtin_malloc(bytes);
    return memory ? __builtin_memset(memory, 0, bytes) : NULL;
}

/* Aligned, and on huge pages where it fills some: weights stream through once a run. Free `*memory`. */
static char *large(uint64_t bytes, char **memory) {
    const size_t huge = 2 << 20, unit = bytes >= 2 * huge ? huge : 512;
    if (bytes > SIZE_MAX - unit || !(*memory = __builtin_malloc(bytes + unit))) return NULL;
    char *start = *memory + -(uintptr_t)*memory % unit;
#ifdef MADV_HUGEPAGE
    if (unit == huge) madvise(start, bytes / huge * huge, MADV_HUGEPAGE);
#endif
    return start;
}
