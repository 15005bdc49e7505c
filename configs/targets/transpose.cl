// dst[W,H] = A[H,W] transposed. A tile goes through local memory, so that both reads and writes run along rows.
//
// TILE  the side of a work-group's tile
// ROWS  rows of work-items in a group
// PAD   unused floats after each row of the tile, which keep a column out of a single bank

__kernel void transpose_tiles(__global float *restrict dst, __global const float *restrict A) {
    __local float tile[TILE][TILE + PAD];
    const int left = get_group_id(0) * TILE, top = get_group_id(1) * TILE, x = get_local_id(0);
    for (int y = get_local_id(1); y < TILE; y += ROWS)
        if (top + y < H && left + x < W) tile[y][x] = A[(long)(top + y) * W + left + x];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int y = get_local_id(1); y < TILE; y += ROWS)
        if (left + y < W && top + x < H) dst[(long)(left + y) * H + top + x] = tile[x][y];
}
