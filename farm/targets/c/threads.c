/* Makes the kernel run on as many OpenMP threads as it was checked with, whoever calls it. */
#include <stdint.h>

int omp_get_max_threads(void), omp_get_dynamic(void), omp_get_max_active_levels(void), omp_get_active_level(void);
void omp_set_num_threads(int), omp_set_dynamic(int), omp_set_max_active_levels(int);

/* The entry as the source defines it. Both are weak, for an entry that comes from an object file as it is. */
__attribute__((weak)) int64_t FARM_INNER(FARM_PARAMETERS);

__attribute__((weak, visibility("default"))) int64_t farm_entry(FARM_PARAMETERS) __asm__(FARM_ENTRY);

int64_t farm_entry(FARM_PARAMETERS) {
    int threads = omp_get_max_threads(), dynamic = omp_get_dynamic(), levels = omp_get_max_active_levels();
    int nests = FARM_THREADS > 1 && levels <= omp_get_active_level();
    if (threads != FARM_THREADS) omp_set_num_threads(FARM_THREADS);
    if (dynamic) omp_set_dynamic(0);
    if (nests) omp_set_max_active_levels(omp_get_active_level() + 1);
    int64_t returned = FARM_INNER(FARM_ARGUMENTS);
    if (threads != FARM_THREADS) omp_set_num_threads(threads);
    if (dynamic) omp_set_dynamic(dynamic);
    if (nests) omp_set_max_active_levels(levels);
    return returned;
}
