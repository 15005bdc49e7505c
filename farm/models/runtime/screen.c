/* Tells whether data suits Winograd's method, which mixes each element into a whole tile of the output. */
#include <stdint.h>

#include "../names.h"

/* Without its sign, a float's bits are ordered as its size is, with infinity and then NaN last. */
static inline int32_t size_of(const float *value) {
    int32_t bits;
    __builtin_memcpy(&bits, value, sizeof bits);
    return bits & INT32_MAX;
}

/* It does not if an element is NaN or over `limit`, or so far above most others that its rounding would drown them. */
int NAMED(is_unsuited)(const float *data, int64_t count, float limit) {
    enum { DROWNING = 14 << 23 /* a factor of 2^14 */, SAMPLES = 64 };
    int32_t largest = 0;
    for (int64_t i = 0; i < count; i++) largest = size_of(data + i) > largest ? size_of(data + i) : largest;
    if (largest > size_of(&limit)) return 1;
    int seen = 0, drowned = 0;
    for (uint32_t i = 0; count && i < SAMPLES; i++) {
        /* Steps of the golden ratio fall in with no period of the tensor. */
        int32_t size = size_of(data + ((uint64_t)(i * 0x9e3779b9u) * count >> 32));
        seen += size > 0;
        drowned += size > 0 && size < largest - DROWNING;
    }
    return 4 * drowned > 3 * seen;
}
