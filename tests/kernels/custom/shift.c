#include <stdint.h>

void shift(const float *x, int64_t rows, int64_t columns, int64_t by, float gain, float *y) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++) y[r * columns + (c + by + columns) % columns] = gain * x[r * columns + c];
}
