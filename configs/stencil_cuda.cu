// dst[H,W] = the mean of each point of src[H+2,W+2] and its four neighbours. Memory bandwidth bounds it.
//
// BX, BY  threads in a block
// WIDTH   adjacent columns for each thread, whose accesses the transforms can merge where they are aligned
// ROWS    rows for each thread, so that a row that is loaded serves up to three

__global__ void __launch_bounds__(BX * BY) stencil(float *__restrict__ dst, const float *__restrict__ src) {
    const int left = (blockIdx.x * BX + threadIdx.x) * WIDTH, top = (blockIdx.y * BY + threadIdx.y) * ROWS;
    if (left >= W || top >= H) return;
    const float *from = src + (long long)top * (W + 2) + left;
    float *to = dst + (long long)top * W + left;
#pragma unroll
    for (int y = 0; y < ROWS; y++)
#pragma unroll
        for (int x = 0; x < WIDTH; x++) {
            if ((H % ROWS != 0 && top + y >= H) || (W % WIDTH != 0 && left + x >= W)) continue;
            const float *centre = from + (y + 1) * (W + 2) + x + 1;
            to[y * W + x] = (centre[0] + centre[-(W + 2)] + centre[W + 2] + centre[-1] + centre[1]) * 0.2f;
        }
}
