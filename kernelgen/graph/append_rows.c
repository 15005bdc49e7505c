/* A cache of `runs` runs. Each has room for `room` rows of `row` bytes, and gets `added` rows after its `kept` ones. */
#include <stdint.h>

/* If the two caches are one, its rows are in place already. */
void kernelgen_append_rows(const char *past, const char *rows, int64_t runs, int64_t kept, int64_t added, int64_t room,
                           int64_t row, char *present) {
    for (int64_t run = 0; run < runs; run++) {
        char *start = present + run * room * row;
        if (past != present && kept) __builtin_memcpy(start, past + run * kept * row, kept * row);
        if (added) __builtin_memcpy(start + kept * row, rows + run * added * row, added * row);
    }
}
