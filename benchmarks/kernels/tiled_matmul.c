/* A plain blocked matmul, as a first try at tuning would have it: quick to build, a millisecond or so to run. */
void work(float *__restrict out, const float *__restrict a, const float *__restrict b) {
    for (int i = 0; i < SIZE * SIZE; i++) out[i] = 0;
    for (int k0 = 0; k0 < SIZE; k0 += Z)
        for (int i0 = 0; i0 < SIZE; i0 += X)
            for (int j0 = 0; j0 < SIZE; j0 += Y)
                for (int i = i0; i < i0 + X; i++)
                    for (int k = k0; k < k0 + Z; k++)
                        for (int j = j0; j < j0 + Y; j++) out[i * SIZE + j] += a[i * SIZE + k] * b[k * SIZE + j];
}
