// dst[W,H] = A[H,W] transposed. A tile goes through threadgroup memory, so that both reads and writes run along rows.
//
// TILE  the side of a threadgroup's tile
// ROWS  rows of threads in a threadgroup
// PAD   unused floats after each row of the tile, which keep a column out of a single bank
#include <metal_stdlib>
using namespace metal;

kernel void transpose_tiles(device float *dst [[buffer(0)]], const device float *A [[buffer(1)]],
                            uint2 group [[threadgroup_position_in_grid]], uint2 at [[thread_position_in_threadgroup]]) {
    threadgroup float tile[TILE][TILE + PAD];
    const uint left = group.x * TILE, top = group.y * TILE, x = at.x;
    for (uint y = at.y; y < TILE; y += ROWS)
        if (top + y < H && left + x < W) tile[y][x] = A[(ulong)(top + y) * W + left + x];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint y = at.y; y < TILE; y += ROWS)
        if (left + y < W && top + x < H) dst[(ulong)(left + y) * H + top + x] = tile[x][y];
}
