// C = A B^T in halves, for sm_90. A producer feeds a ring of tiles to a consumer warpgroup. The two blocks of a cluster
// have 64 rows of A each, and each loads half of B's 16 rows for both. `surplus` and `flip` plant faults.
#ifndef STAGES
#define STAGES 2
#endif
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

struct alignas(64) Map { char opaque[128]; };
struct Output { int steps; Map c; };
struct alignas(1024) Shared {
    char a[STAGES][64 * 128], b[STAGES][16 * 128];
    float c[64][16];
    unsigned long long full[STAGES], empty[STAGES];
};

__device__ unsigned at(const void *pointer) { return __cvta_generic_to_shared(pointer); }
__device__ unsigned long long matrix(const char *start) { return 1ull << 62 | 64ull << 32 | (at(start) & 0x3ffff) >> 4; }

__device__ void wait(void *barrier, int parity) {
    for (int done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(at(barrier)), "r"(parity) : "memory");
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(256, 2)
pipeline(const __grid_constant__ Map a, const __grid_constant__ Map b, const __grid_constant__ Output output, int surplus, int flip) {
    __shared__ Shared s;
    int rank = blockIdx.x % 2, row = blockIdx.x * 64, t = threadIdx.x;
    if (t < STAGES) {
        PTX("mbarrier.init.shared.b64 [%0], 1;", "r"(at(s.full + t)));
        PTX("mbarrier.init.shared.b64 [%0], 2;", "r"(at(s.empty + t)));
    }
    PTX("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
    if (t >= 128) {
        PTX("setmaxnreg.dec.sync.aligned.u32 40;");
#pragma unroll 1
        for (int step = 0; t == 160 && step < output.steps + STAGES; step++) {
            int slot = step % STAGES;
            wait(s.empty + slot, step / STAGES % 2 ^ 1 ^ flip >> 1);
            if (step >= output.steps) continue;
            PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(at(s.full + slot)), "r"(80 * 128 + surplus));
            PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];",
                "r"(at(s.a[slot])), "l"(&a), "r"(64 * step), "r"(row), "r"(at(s.full + slot)));
            PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;",
                "r"(at(s.b[slot] + 1024 * rank)), "l"(&b), "r"(64 * step), "r"(8 * rank), "r"(at(s.full + slot)));
        }
        return;
    }
    PTX("setmaxnreg.inc.sync.aligned.u32 216;");
    float d[8] = {};
#pragma unroll 1
    for (int step = 0; step < output.steps; step++) {
        int slot = step % STAGES;
        wait(s.full + slot, step / STAGES % 2 ^ flip & 1);
        PTX("wgmma.fence.sync.aligned;");
        for (int k = 0; k < 128; k += 32)
            asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;"
                         : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
                         : "l"(matrix(s.a[slot] + k)), "l"(matrix(s.b[slot] + k)));
        PTX("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
        if (t < 2) PTX("{ .reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r]; }", "r"(at(s.empty + slot)), "r"(t));
    }
    for (int i = 0; i < 8; i++) s.c[t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8][i / 4 * 8 + t % 4 * 2 + i % 2] = d[i];
    PTX("fence.proxy.async; bar.sync 1, 128;");
    if (t) return;
    PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2];", "l"(&output.c), "r"(row), "r"(at(s.c)));
    PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
}
