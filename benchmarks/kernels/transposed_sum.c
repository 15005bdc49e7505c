/* out = a + the transpose of b, in tiles. It builds and runs so quickly that a tuner's own costs are all that shows. */
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)

void work(float *__restrict out, const float *__restrict a, const float *__restrict b) {
    for (int i0 = 0; i0 < SIZE; i0 += X)
        for (int j0 = 0; j0 < SIZE; j0 += Y)
            UNROLLED(1) for (int i = i0; i < i0 + X; i++)
                UNROLLED(Z) for (int j = j0; j < j0 + Y; j++) out[i * SIZE + j] = a[i * SIZE + j] + b[j * SIZE + i];
}
