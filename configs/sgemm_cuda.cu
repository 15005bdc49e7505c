// C[M,N] = A[M,K] B[K,N] in float32, row-major, for any M, N and K.
//
// A block computes BM by BN of C, and each of its threads TM by TN of that, in registers. Slices of A and B,
// BK deep, pass through shared memory. With STAGES = 2 the next slice is fetched into registers while this one
// is multiplied, and one barrier a slice is enough.

constexpr int THREADS = (BM / TM) * (BN / TN);
constexpr int A_LOADS = BM * BK / 4 / THREADS, B_LOADS = BK * BN / 4 / THREADS;
// A is stored transposed. The padding spreads those stores over the banks, and keeps rows 16-byte aligned.
constexpr int A_PITCH = BM + 4;
constexpr int STAGE_FLOATS = BK * (A_PITCH + BN);

// Four floats of a ROWS by COLUMNS matrix, with zeros beyond its edges. WHOLE says that no tile meets an edge.
template <int ROWS, int COLUMNS, bool WHOLE>
__device__ __forceinline__ float4 load4(const float *__restrict__ matrix, int row, int column) {
    const float *p = matrix + (long long)row * COLUMNS + column;
    float4 value = {0, 0, 0, 0};
    if (!WHOLE && row >= ROWS) return value;
    if (COLUMNS % 4 == 0) return WHOLE || column < COLUMNS ? *(const float4 *)p : value;
    if (column < COLUMNS) value.x = p[0];
    if (column + 1 < COLUMNS) value.y = p[1];
    if (column + 2 < COLUMNS) value.z = p[2];
    if (column + 3 < COLUMNS) value.w = p[3];
    return value;
}

__global__ void __launch_bounds__(THREADS)
    sgemm(const float *__restrict__ A, const float *__restrict__ B, float *__restrict__ C) {
    extern __shared__ float4 shared[];
    const int top = blockIdx.y * BM, left = blockIdx.x * BN;
    // A thread's tile is made of 4 by 4 pieces spread over the block's, so that a warp reads adjacent words.
    const int row = threadIdx.x / (BN / TN) * 4, column = threadIdx.x % (BN / TN) * 4;
    constexpr int ROW_STEP = BM / (TM / 4), COLUMN_STEP = BN / (TN / 4);

    float4 a_next[A_LOADS], b_next[B_LOADS];
    auto fetch = [&](int k) {
#pragma unroll
        for (int i = 0; i < A_LOADS; i++) {
            int at = threadIdx.x + i * THREADS;
            a_next[i] = load4<M, K, M % BM == 0 && K % BK == 0>(A, top + at / (BK / 4), k + at % (BK / 4) * 4);
        }
#pragma unroll
        for (int i = 0; i < B_LOADS; i++) {
            int at = threadIdx.x + i * THREADS;
            b_next[i] = load4<K, N, K % BK == 0 && N % BN == 0>(B, k + at / (BN / 4), left + at % (BN / 4) * 4);
        }
    };

    float sum[TM][TN] = {};
    fetch(0);
    for (int k = 0; k < K; k += BK) {
        float *a_slice = (float *)shared + k / BK % STAGES * STAGE_FLOATS, *b_slice = a_slice + BK * A_PITCH;
#pragma unroll
        for (int i = 0; i < A_LOADS; i++) {
            int at = threadIdx.x + i * THREADS;
            float *to = a_slice + at % (BK / 4) * 4 * A_PITCH + at / (BK / 4);
            to[0] = a_next[i].x, to[A_PITCH] = a_next[i].y;
            to[2 * A_PITCH] = a_next[i].z, to[3 * A_PITCH] = a_next[i].w;
        }
#pragma unroll
        for (int i = 0; i < B_LOADS; i++) ((float4 *)b_slice)[threadIdx.x + i * THREADS] = b_next[i];
        __syncthreads();
        if (k + BK < K) fetch(k + BK);
#pragma unroll
        for (int step = 0; step < BK; step++) {
            float4 a[TM / 4], b[TN / 4];
#pragma unroll
            for (int i = 0; i < TM / 4; i++) a[i] = *(float4 *)(a_slice + step * A_PITCH + row + i * ROW_STEP);
#pragma unroll
            for (int j = 0; j < TN / 4; j++) b[j] = *(float4 *)(b_slice + step * BN + column + j * COLUMN_STEP);
#pragma unroll
            for (int i = 0; i < TM; i++)
#pragma unroll
                for (int j = 0; j < TN; j++) sum[i][j] += ((float *)a)[i] * ((float *)b)[j];
        }
        if (STAGES == 1) __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < TM; i++) {
        int y = top + row + i / 4 * ROW_STEP + i % 4;
#pragma unroll
        for (int j = 0; j < TN; j += 4) {
            int x = left + column + j / 4 * COLUMN_STEP;
            float *to = C + (long long)y * N + x;
            if ((M % BM != 0 && y >= M) || (N % BN != 0 && x >= N)) continue;
            if (N % 4 == 0) {
                *(float4 *)to = make_float4(sum[i][j], sum[i][j + 1], sum[i][j + 2], sum[i][j + 3]);
            } else {
#pragma unroll
                for (int lane = 0; lane < 4; lane++)
                    if (x + lane < N) to[lane] = sum[i][j + lane];
            }
        }
    }
}
