// CUTLASS 3's GEMM for sm_90, with TMA and clusters. Macros choose the SCHEDULE, the EPILOGUE and the sizes.
// `prepare` makes the kernel's parameters on the host, and calls `encode` in the place of the driver.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cuda.h>

#include <cstring>

#include "cutlass/cutlass.h"
#include "cutlass/device_kernel.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

using cute::Int;
using cutlass::half_t;
namespace arch = cutlass::arch;
namespace epilogue = cutlass::epilogue;
namespace gemm = cutlass::gemm;
namespace layout = cutlass::layout;

using Tile = cute::Shape<Int<ROWS>, Int<COLUMNS>, Int<64>>;
using Cluster = cute::Shape<Int<CLUSTER_ROWS>, Int<CLUSTER_COLUMNS>, Int<1>>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, half_t,
    layout::RowMajor, 8, half_t, layout::RowMajor, 8, epilogue::EPILOGUE>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, half_t, layout::RowMajor, 8, half_t, layout::RowMajor, 8, float, Tile, Cluster,
    gemm::collective::StageCount<3>, gemm::SCHEDULE>::CollectiveOp;
using Gemm = gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>;

template __global__ void cutlass::device_kernel<Gemm>(CUTLASS_GRID_CONSTANT Gemm::Params const);

typedef void (*encode_t)(void *, int, unsigned, void *, const cuuint64_t *, const cuuint64_t *, const unsigned *, int);
static encode_t encode;

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    encode(map, type, rank, address, sizes, strides, box, swizzle);
    return CUDA_SUCCESS;
}

// D = A B + 2 C, for `addresses` in that order with D last. `launch` gets the grid, the threads and the shared bytes.
extern "C" int prepare(encode_t given, half_t **addresses, int m, int n, int k, int multiprocessors, void *parameters, unsigned *launch) {
    encode = given;
    Gemm::Arguments arguments{gemm::GemmUniversalMode::kGemm, {m, n, k},
                              {addresses[0], {k, {}, 0}, addresses[1], {{}, n, 0}},
                              {{1.0f, 2.0f}, addresses[2], {n, {}, 0}, addresses[3], {n, {}, 0}}};
    arguments.hw_info.sm_count = multiprocessors;
    Gemm::Params made = Gemm::to_underlying_arguments(arguments, nullptr);
    dim3 grid = Gemm::get_grid_shape(made);
    const unsigned sizes[] = {grid.x, grid.y, grid.z, Gemm::get_block_shape().x, Gemm::SharedStorageSize};
    std::memcpy(parameters, &made, sizeof made), std::memcpy(launch, sizes, sizeof sizes);
    return sizeof made;
}
