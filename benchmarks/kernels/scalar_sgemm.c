/* Built with vectorizing off. This order of loops is the faster of the two usual ones. */
void sgemm(const float *restrict A, const float *restrict B, float *restrict C, int n) {
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < n; j++) C[i * n + j] = 0;
        for (int k = 0; k < n; k++)
            for (int j = 0; j < n; j++) C[i * n + j] += A[i * n + k] * B[k * n + j];
    }
}
