/* What translated PTX and the runtime share.
 *
 * Each PTX thread is a fiber that runs until it must wait for others: at a barrier, at a warp-wide
 * instruction, or now and then in a loop that may be spinning. Blocks run one after another, but those of
 * a cluster or of a cooperative grid are resident together, and take turns.
 */
#ifndef EMULATOR_H
#define EMULATOR_H

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;

/* A generic address has its window in the bits above WINDOW_BITS. Each global allocation is a window. */
#define WINDOW_BITS 40
enum { GENERIC, SHARED, LOCAL, CONSTANT, PARAMETER, FUNCTION, GLOBAL };
#define WINDOW(space) ((u64)(space) << WINDOW_BITS)
/* Above these bits, a shared address has 0 for the thread's own block, or 1 more than the rank of another. */
#define RANK_SHIFT 24

enum { PLAIN, ORDERED, SWAPPING };
/* All but WEAK are strong, as the PTX memory model says. EXCHANGING is an ordered load or store, or an exchange.
 * Before an IDEMPOTENT atomic, such as a maximum or a compare-and-swap, a plain read often asks whether it is needed. */
enum { WEAK, VOLATILE, EXCHANGING, ACCUMULATING, IDEMPOTENT };

/* A memory instruction. `index` numbers the kernel's memory instructions. */
typedef struct {
    u32 line, index;
    u8 space, bytes, order;
    u32 unused; /* a bit for each byte of a widened load that nothing looks at */
    u8 strength, is_narrow; /* narrow: its scope is the block */
    u8 reaches_peers;       /* the address may be in another block's shared memory */
    u8 is_bulk;             /* it is a bulk copy's, in global memory */
} site_t;

/* A block's place in its cluster. Each member is named after its special register. */
typedef struct {
    u32 clusterid[3], nclusterid[3], cluster_ctaid[3], cluster_nctaid[3];
    u32 cluster_ctarank, cluster_nctarank, is_explicit_cluster;
} place_t;

typedef struct {
    u32 tid[3], ntid[3], ctaid[3], nctaid[3], lane, warp, dynamic_shared, total_shared;
    const place_t *place;
    u64 clock;   /* instructions executed */
    u32 *visits; /* of each basic block */
    u32 stack;   /* bytes of local memory in use */
    u32 carry, loops;
    u32 commits; /* of groups of asynchronous copies */
    u32 observed; /* whether it has made an atomic or ordered access, which a fence then acquires by */
    u32 wants_grid; /* whether it has asked for the grid's workspace */
    u32 bulk_commits;
    u32 products_committed, products_done; /* groups of wgmma */
    u32 product_fences, is_group_fenced;   /* how many there were, and whether one came after the last commit */
} thread_t;

#pragma GCC visibility push(default)

void emu_fail(thread_t *t, u32 line, const char *format, ...) __attribute__((noreturn, format(printf, 3, 4)));
void emu_trap(thread_t *t, u32 line) __attribute__((noreturn));
void emu_lack(u32 which) __attribute__((noreturn)); /* it has reached an instruction with no translation */

u64 emu_load(thread_t *t, const site_t *site, u64 address);
void emu_store(thread_t *t, const site_t *site, u64 address, u64 value);
void emu_load_wide(thread_t *t, const site_t *site, u64 address, void *to);
void emu_store_wide(thread_t *t, const site_t *site, u64 address, const void *from);
void *emu_atomic(thread_t *t, const site_t *site, u64 address);
/* Reads `size` bytes, and fills the rest of the destination with zeros. They arrive when the thread waits for them. */
void emu_copy_async(thread_t *t, const site_t *to_site, u64 to, const site_t *from_site, u64 from, u32 size);
void emu_commit(thread_t *t);
void emu_wait(thread_t *t, u32 groups_left);
u32 emu_push(thread_t *t, u32 line, u32 bytes, u32 alignment);
void emu_copy_local(thread_t *t, u64 to, u64 from, u32 bytes);
void emu_assert_failed(thread_t *t, u32 line, u64 message);

void emu_fence(thread_t *t, int is_wide); /* wide: other blocks see it too */
void emu_yield(thread_t *t, u32 line);
void emu_exit(thread_t *t) __attribute__((noreturn));
/* Returns how many threads arrived with `predicate` set in its low half, and how many in all in its high. */
u32 emu_barrier(thread_t *t, u32 line, u32 id, u32 expected, int waits, int aligned, int predicate);
/* Waits for the lanes in `mask`, and returns the value that each brought. `present` gets those that came. */
const u64 *emu_exchange(thread_t *t, u32 line, u32 kind, u32 mask, u64 value, u32 *present);
u32 emu_active_mask(thread_t *t, u32 line);
u64 emu_grid_workspace(thread_t *t); /* %envreg1 and %envreg2 */
void emu_cluster_arrive(thread_t *t, u32 line, int releases);
void emu_cluster_wait(thread_t *t, u32 line);
/* Of a shared address, generic or not. */
u64 emu_map_address(thread_t *t, u32 line, u64 address, u32 rank);
u32 emu_rank_of(thread_t *t, u64 address);
u64 emu_shuffle(thread_t *t, u32 line, u32 mode, u32 a, u32 b, u32 c, u32 mask);

enum { E_F16, E_BF16, E_TF32, E_F32, E_F64, E_S32, E_S8, E_U8, E_S4, E_U4, E_E4M3, E_E5M2 }; /* the types of a matrix's elements */
enum { DENSE, ANY_METADATA, ORDERED_METADATA };
/* D = A B + C. A slot is one element in one lane. */
typedef struct { u16 m, n, k, a, b, c, d, a_slots, b_slots, sparsity, saturates, is_opaque; } product_t;
typedef struct { u64 a[8], b[8], c[8]; u32 metadata, selector, is_done; u64 d[8]; } fragments_t;
typedef struct { u16 type, slots, length, elements, is_turned, is_stored; } tile_t;
void emu_multiply(thread_t *t, u32 line, const product_t *product, fragments_t *own);
void emu_load_matrices(thread_t *t, const site_t *site, u64 address, u32 count, int transposed, u32 *own);
void emu_store_matrices(thread_t *t, const site_t *site, u64 address, u32 count, int transposed, const u32 *own);
/* The same for matrices of bytes, which are always transposed: 16 by 16 are loaded, and 16 by 8 stored. */
void emu_load_bytes(thread_t *t, const site_t *site, u64 address, u32 count, u32 *own);
void emu_store_bytes(thread_t *t, const site_t *site, u64 address, u32 count, const u32 *own);
u32 emu_transpose(thread_t *t, u32 line, u32 own);
void emu_move_fragment(thread_t *t, const site_t *site, u64 address, const tile_t *tile, u32 stride, u64 *registers);

/* D = A B + D, by a warpgroup. The registers are places in the thread's array of tagged ones; without any, A is in memory. */
typedef struct { u8 type, is_transposed; s8 scale; } operand_t;
typedef struct { u16 columns, depth, d, saturates; operand_t a, b; const u16 *d_registers, *a_registers; } wide_product_t;
typedef struct { u64 *registers, a, b; u32 keeps; } share_t; /* a thread's operands: `a` and `b` are descriptors */
void emu_multiply_async(thread_t *t, u32 line, const wide_product_t *product, const share_t *share);
void emu_products_commit(thread_t *t);
void emu_products_wait(thread_t *t, u32 line, u32 groups_left);
u64 emu_read_tagged(thread_t *t, u32 line, u64 tagged);
void emu_write_tagged(thread_t *t, u32 line, u64 *to, u32 bits);
void emu_move_tagged(thread_t *t, u32 line, u64 *to, u64 from);
void emu_set_registers(thread_t *t, u32 line, u32 count, int increases);

enum { RELAXED = 1, DROPS = 2, CANNOT_COMPLETE = 4 };
void emu_mbarrier_set(thread_t *t, u32 line, u64 address, int is_valid, u32 count);
/* Returns the state before: the phase in its upper half, and the pending arrivals in its lower. */
u64 emu_mbarrier_arrive(thread_t *t, u32 line, u64 address, u32 count, u32 announced, u32 copied, u32 options);
u32 emu_mbarrier_test(thread_t *t, u32 line, u64 address, u64 state, int is_parity);
void emu_mbarrier_track_copies(thread_t *t, u32 line, u64 address, int arrives);
void emu_proxy_fence(thread_t *t, int of_shared, int of_global);

/* As CUtensorMapDataType. */
enum { MAP_U8, MAP_U16, MAP_U32, MAP_S32, MAP_U64, MAP_S64, MAP_F16, MAP_F32, MAP_F64, MAP_BF16, MAP_F32_FLUSHED, MAP_TF32,
       MAP_TF32_FLUSHED, MAP_TYPES };
enum { R_NONE, R_ADD, R_MIN, R_MAX, R_INC, R_DEC, R_AND, R_OR, R_XOR };
/* `shared` is the destination, or the source if it `is_store`. `site` is for the other end. `targets` has a bit for each rank. */
typedef struct { const site_t *site; u64 shared, mbarrier; u16 is_store, operation, is_multicast, targets; } transfer_t;
void emu_bulk_copy(thread_t *t, const transfer_t *given, u64 address, u32 size, u32 type);
void emu_tensor_copy(thread_t *t, const transfer_t *given, const site_t *map_site, u64 map_address, u32 rank, const s32 *corner);
void emu_store_async(thread_t *t, const transfer_t *given, const void *from, u32 type);
void emu_bulk_wait(thread_t *t, u32 groups_left, int only_for_reads);
enum { GLOBAL_ADDRESS, RANK, BOX_DIM, GLOBAL_DIM, GLOBAL_STRIDE, ELEMENT_STRIDE, ELEMTYPE, INTERLEAVE_LAYOUT, SWIZZLE_MODE, FILL_MODE };
void emu_map_replace(thread_t *t, const site_t *site, u64 address, u32 field, u32 axis, u64 value);
void emu_map_copy(thread_t *t, const site_t *to_site, u64 to, const site_t *from_site, u64 from);
void emu_map_fence(thread_t *t, int acquires, u64 address);

enum { NEAREST, TO_ZERO, DOWN, UP, AWAY };
enum { ADD, SUB, MUL, DIV, FMA, SQRT, RCP };
double emu_directed(int operation, int single, int mode, double a, double b, double c);
double emu_round(long double value, int precision, int max_exponent, int mode);
double emu_from_half(u32 bits);
u32 emu_half_bits(double exact);
double emu_from_e4m3(u32 bits);
u32 emu_float8_bits(double value, int is_e4m3); /* the nearest finite one */
double emu_min_max(double a, double b, int maximum, int keep_nan);
u32 emu_permute(u32 a, u32 b, u32 selector);
u64 emu_extract(u64 a, u32 position, u32 length, u32 bits, int is_signed);
u64 emu_insert(u64 a, u64 b, u32 position, u32 length, u32 bits);
u64 emu_reverse(u64 a, u32 bits);

#pragma GCC visibility pop

/* Macros, since a very long kernel is compiled without inlining. */
#define PUN(from, to, value) (((union { from given; to wanted; }){value}).wanted)
#define F32(bits) PUN(u32, float, (u32)(bits))
#define F64(bits) PUN(u64, double, bits)
#define BITS32(value) ({ float f_ = (value); f_ != f_ ? 0x7fffffffu : PUN(float, u32, f_); })
#define BITS64(value) ({ double d_ = (value); d_ != d_ ? 0xfff8000000000000ull : PUN(double, u64, d_); })
#define FLUSH(value, least) ({ __auto_type z_ = (value); z_ > -(least) && z_ < (least) ? z_ * 0 : z_; })
#define SATURATE(value) ({ __auto_type s_ = (value); s_ > 1 ? 1 : s_ > 0 ? s_ : 0; })
#define RELU(value) ({ __auto_type r_ = (value); r_ <= 0 ? 0 : r_; })
#define CLAMP(value, low, high) ({ __auto_type c_ = (value); c_ < (low) ? (low) : c_ > (high) ? (high) : c_; })
#define ENTER(block, instructions) (t->visits[block]++, t->clock += (instructions))
#define LOOPS_IN_A_TURN 256
#define MAY_SPIN(line) do { if (++t->loops % LOOPS_IN_A_TURN == 0) emu_yield(t, line); } while (0)

#endif
