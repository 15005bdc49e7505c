/* Stands in for <metal_stdlib>, so that a C++ compiler can build Metal source for the CPU.
 *
 * It includes nothing, since the C library has names that Metal leaves to the kernel. */
#pragma once
#define KG_METAL_CHECK 1

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define M_PI_F 3.14159265f

/* In threadgroups.c. */
extern "C" {
struct kg_place {
    uint threadgroup_position_in_grid[3], thread_position_in_threadgroup[3], thread_position_in_grid[3];
    uint threadgroups_per_grid[3], threads_per_threadgroup[3], threads_per_grid[3], thread_index_in_threadgroup[3];
};
int kg_dispatch(void (*)(void **, const kg_place *), void **, const uint *, const uint *);
void kg_barrier(const void *);
void kg_declare(void *, size_t, ulong *);
void kg_require_within(long, long, const char *);
}

namespace metal {

template <class To, class From> To as_type(From from) {
    static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

/* Its arithmetic is done in float, and rounded when it is stored. */
struct half {
    ushort bits;

    half() = default;
    half(float x) {
        const uint all = as_type<uint>(x), size = all & 0x7fffffff;
        const uint normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
        const uint tiny = as_type<uint>(as_type<float>(size) + 0.5f) - 0x3f000000;
        bits = (all >> 16 & 0x8000) | (size < 0x38800000 ? tiny : size < 0x47800000 ? normal : x == x ? 0x7c00 : 0x7e00);
    }
    operator float() const {
        const uint size = (bits & 0x7fffu) << 13, finite = as_type<uint>(as_type<float>(size) * 0x1p112f);
        return as_type<float>(finite | (size >= 0x0f800000 ? 0x7f800000 : 0) | (bits & 0x8000u) << 16);
    }
};

template <class T, int lanes> struct components;
template <class T> struct alignas(2 * sizeof(T)) components<T, 2> { T x, y; };
template <class T> struct alignas(4 * sizeof(T)) components<T, 3> { T x, y, z; };
template <class T> struct alignas(4 * sizeof(T)) components<T, 4> { T x, y, z, w; };

#define KG_OPERATOR(op)                                                   \
    vec &operator op##=(vec other) {                                      \
        for (int i = 0; i < lanes; i++) (*this)[i] = (*this)[i] op other[i]; \
        return *this;                                                     \
    }                                                                     \
    friend vec operator op(vec a, vec b) { return a op## = b; }

template <class T, int lanes> struct vec : components<T, lanes> {
    vec() = default;
    vec(T all) {
        for (int i = 0; i < lanes; i++) (*this)[i] = all;
    }
    template <class... Rest> vec(T x, T y, Rest... rest) : components<T, lanes>{x, y, T(rest)...} {
        static_assert(sizeof...(rest) + 2 == lanes, "a vector takes one value, or one for each lane");
    }
    template <class U> explicit vec(vec<U, lanes> other) {
        for (int i = 0; i < lanes; i++) (*this)[i] = T(other[i]);
    }
    T &operator[](int i) { return reinterpret_cast<T *>(this)[i]; }
    T operator[](int i) const { return reinterpret_cast<const T *>(this)[i]; }
    KG_OPERATOR(+) KG_OPERATOR(-) KG_OPERATOR(*) KG_OPERATOR(/)
};

template <class T, int lanes> T dot(vec<T, lanes> a, vec<T, lanes> b) {
    T sum = 0;
    for (int i = 0; i < lanes; i++) sum = sum + a[i] * b[i];
    return sum;
}

namespace precise {
#define KG_FUNCTION(name) inline float name(float x) { return __builtin_##name##f(x); }
KG_FUNCTION(sqrt) KG_FUNCTION(exp) KG_FUNCTION(exp2) KG_FUNCTION(log) KG_FUNCTION(log2) KG_FUNCTION(tanh)
KG_FUNCTION(sin) KG_FUNCTION(cos)
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline float fmin(float a, float b) { return __builtin_fminf(a, b); }
inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
}
namespace fast = precise;
using namespace precise;

KG_FUNCTION(fabs) KG_FUNCTION(floor) KG_FUNCTION(ceil) KG_FUNCTION(rint) KG_FUNCTION(trunc)
inline float copysign(float size, float sign) { return __builtin_copysignf(size, sign); }
inline bool isnan(float x) { return x != x; }
template <class T> T fma(T a, T b, T c) { return a * b + c; }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> T clamp(T x, T low, T high) { return min(max(x, low), high); }

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

} // namespace metal

using metal::as_type;
using metal::half;
#define KG_VECTORS(T) typedef metal::vec<T, 2> T##2; typedef metal::vec<T, 3> T##3; typedef metal::vec<T, 4> T##4;
KG_VECTORS(char) KG_VECTORS(uchar) KG_VECTORS(short) KG_VECTORS(ushort) KG_VECTORS(int) KG_VECTORS(uint)
KG_VECTORS(long) KG_VECTORS(ulong) KG_VECTORS(half) KG_VECTORS(float)

/* Makes a kernel's parameter from an address: that of a buffer, or of a position's three numbers. */
template <class T> struct kg_parameter {
    static T at(const void *address) { return *(const uint *)address; }
};
template <class T> struct kg_parameter<T *> {
    static T *at(const void *address) { return (T *)address; }
};
template <class T> struct kg_parameter<T &> {
    static T &at(const void *address) { return *(T *)address; }
};
template <class T, int lanes> struct kg_parameter<metal::vec<T, lanes>> {
    static metal::vec<T, lanes> at(const void *address) {
        metal::vec<T, lanes> position;
        for (int i = 0; i < lanes; i++) position[i] = ((const uint *)address)[i];
        return position;
    }
};
template <class... Parameters, class... Addresses> void kg_call(void (*function)(Parameters...), Addresses... addresses) {
    function(kg_parameter<Parameters>::at(addresses)...);
}

/* Defines `int NAME_check(void **buffers, const unsigned grid[3], const unsigned block[3])` for the kernel NAME.
 * Its other arguments are an address for each of the kernel's parameters, from `kg_buffers` or `kg_at`. */
#define KG_ENTRY(name, ...)                                                                               \
    extern "C" int name##_check(void **kg_given, const unsigned kg_grid[3], const unsigned kg_block[3]) { \
        const auto kg_body = [](void **kg_buffers, const kg_place *kg_at) { kg_call(name, __VA_ARGS__); }; \
        return kg_dispatch(kg_body, kg_given, kg_grid, kg_block);                                         \
    }

/* The address of its own variable tells one barrier from another. */
#define threadgroup_barrier(flags) ({ static char kg_here; (void)metal::mem_flags(flags); kg_barrier(&kg_here); })

/* A variable in threadgroup memory is made `static`, and this follows its declaration. */
#define KG_SHARED(name) { static ulong kg_turn; kg_declare(&name, sizeof name, &kg_turn); }

#define kernel static
#define device
#define constant const
#define thread
#define threadgroup
#pragma GCC poison double
