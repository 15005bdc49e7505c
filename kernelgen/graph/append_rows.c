/* A cache of `runs` runs. Each has room for `room` rows of `row` bytes, and gets `added` rows after its `kept` ones. */
#include <stdint.h>

/* If the two caches are one, its rows are in place already. */
static void append(const char *past, const char *rows, int64_t run, int64_t start, int64_t kept, int64_t added,
                   int64_t room, int64_t row, char *present) {
    char *own = present + run * room * row;
    if (past != present && start) __builtin_memcpy(own, past + run * kept * row, start * row);
    if (added) __builtin_memcpy(own + start * row, rows + run * added * row, added * row);
    if (start < kept) __builtin_memset(own + (start + added) * row, 0, (kept - start) * row);
}

int kernelgen_append_rows(const char *past, const char *rows, int64_t runs, int64_t kept, int64_t added, int64_t room,
                          int64_t row, char *present) {
    for (int64_t run = 0; run < runs; run++) append(past, rows, run, kept, kept, added, room, row, present);
    return 0;
}

/* Each run keeps only the rows before its start, and ends in zeros. In place, that would change an earlier result. */
int kernelgen_insert_rows(const char *past, const char *rows, const int32_t *starts, int64_t runs, int64_t kept,
                          int64_t added, int64_t room, int64_t row, char *present) {
    for (int64_t run = 0; run < runs; run++) {
        if (past == present && starts[run] < kept) return 1;
        append(past, rows, run, starts[run], kept, added, room, row, present);
    }
    return 0;
}
