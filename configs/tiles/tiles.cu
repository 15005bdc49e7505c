// Small, fully unrolled kernels for one thread. They have no parameters: what is searched is their PTX.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

// C[M,N] = A[M,K] B[K,N]
template <int ROWS, int COLUMNS, int DEPTH>
__global__ void gemm_tile(const float *A, const float *B, float *C) {
    float a[ROWS * DEPTH], b[DEPTH * COLUMNS];
    EACH(i, ROWS * DEPTH) a[i] = A[i];
    EACH(i, DEPTH * COLUMNS) b[i] = B[i];
    EACH(i, ROWS) EACH(j, COLUMNS) {
        float sum = 0;
        EACH(k, DEPTH) sum += a[i * DEPTH + k] * b[k * COLUMNS + j];
        C[i * COLUMNS + j] = sum;
    }
}

// y[M] = A[M,K] x[K]
template <int ROWS, int DEPTH>
__global__ void gemv_tile(const float *A, const float *x, float *y) {
    EACH(i, ROWS) {
        float sum = 0;
        EACH(k, DEPTH) sum += A[i * DEPTH + k] * x[k];
        y[i] = sum;
    }
}

// B[N,M] = the transpose of A[M,N]
template <int ROWS, int COLUMNS>
__global__ void transpose_tile(const float *A, float *B) {
    EACH(i, ROWS) EACH(j, COLUMNS) B[j * ROWS + i] = A[i * COLUMNS + j];
}

// y[N] = the correlation of x[N + R - 1] with taps[R]
template <int LENGTH, int TAPS>
__global__ void filter_tile(const float *x, const float *taps, float *y) {
    EACH(i, LENGTH) {
        float sum = 0;
        EACH(r, TAPS) sum += x[i + r] * taps[r];
        y[i] = sum;
    }
}
