/* CUTLASS's sparse GEMM for one block, and its own two host functions for the metadata.
 * ELEMENT and SUM are its types, and BITS is the size of ELEMENT. */
#include "cutlass/cutlass.h"
#include "cutlass/layout/matrix.h"
#include "cutlass/numeric_types.h"

using Rows = cutlass::layout::RowMajor;
using Reordered = cutlass::layout::ColumnMajorInterleaved<2>;
using Metadata = cutlass::platform::conditional<BITS == 16, uint16_t, uint32_t>::type;
constexpr int COLUMNS_PER_WORD = 256 / BITS;

#ifdef __CUDACC__
#include "cutlass/gemm/device/gemm_sparse.h"

using cutlass::gemm::GemmShape;
using Kernel = cutlass::gemm::device::SparseGemm<
    ELEMENT, Rows, ELEMENT, cutlass::layout::ColumnMajor, SUM, Rows, SUM, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    GemmShape<64, 64, 1024 / BITS>, GemmShape<32, 32, 1024 / BITS>, GemmShape<16, 8, 512 / BITS>,
    cutlass::epilogue::thread::LinearCombination<SUM, 4, SUM, SUM>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>::GemmKernel;

extern "C" __global__ void sparse(ELEMENT *a, ELEMENT *b, SUM *c, Metadata *e, int k) {
    extern __shared__ __align__(128) char memory[];
    const Kernel::Params params({64, 64, k}, {1, 1, 1}, {a, Rows(k / 2)}, {b, cutlass::layout::ColumnMajor(k)}, {c, Rows(64)},
                                {c, Rows(64)}, {e, Reordered::packed({64, k / COLUMNS_PER_WORD})});
    Kernel()(params, *reinterpret_cast<Kernel::SharedStorage *>(memory));
}
#else
#include "cutlass/util/host_reorder.h"
#include "cutlass/util/host_uncompress.h"

extern "C" void prepare(ELEMENT *kept, Metadata *plain, int k, ELEMENT *dense, Metadata *reordered) {
    const int words = k / COLUMNS_PER_WORD;
    const cutlass::TensorRef<Metadata, Rows> metadata(plain, Rows(words));
    cutlass::uncompress<ELEMENT, Rows>({dense, Rows(k)}, {kept, Rows(k / 2)}, metadata, 64, k);
    cutlass::reorder_meta<Metadata, Reordered>({reordered, Reordered::packed({64, words})}, metadata, {64, 64, words});
}
#endif
