/* The arithmetic that C has no operator for. */
#include <fenv.h>
#include <math.h>

#include "emulator.h"

double emu_directed(int operation, int single, int mode, double a, double b, double c) {
    static const int MODES[] = {[NEAREST] = FE_TONEAREST, [TO_ZERO] = FE_TOWARDZERO, [DOWN] = FE_DOWNWARD, [UP] = FE_UPWARD};
    /* Volatile keeps the operation between the two changes of mode. */
#define COMPUTE(type, fused, root)                                                                       \
    volatile type x = a, y = b, z = c;                                                                   \
    fesetround(MODES[mode]);                                                                             \
    volatile type result = operation == ADD ? x + y : operation == SUB ? x - y : operation == MUL ? x * y \
        : operation == DIV ? x / y : operation == FMA ? fused(x, y, z) : operation == SQRT ? root(x) : 1 / x; \
    fesetround(FE_TONEAREST);                                                                            \
    return result;
    if (single) {
        COMPUTE(float, fmaf, sqrtf)
    }
    COMPUTE(double, fma, sqrt)
}

/* `value` rounded once, to a binary format of `precision` bits whose largest exponent is `max_exponent`. */
double emu_round(long double value, int precision, int max_exponent, int mode) {
    if (value == 0 || !isfinite(value)) return value;
    int exponent = ilogbl(value) < 1 - max_exponent ? 1 - max_exponent : ilogbl(value);
    long double units = scalbnl(value, precision - 1 - exponent);
    units = mode == NEAREST ? rintl(units) : mode == TO_ZERO ? truncl(units) : mode == DOWN ? floorl(units)
            : mode == UP    ? ceill(units) : roundl(units);
    long double rounded = scalbnl(units, exponent + 1 - precision);
    long double largest = scalbnl(2 - scalbnl(1, 1 - precision), max_exponent);
    if (fabsl(rounded) <= largest) return rounded;
    int inward = mode == TO_ZERO || mode == (value > 0 ? DOWN : UP);
    return copysignl(inward ? largest : INFINITY, value);
}

double emu_from_half(u32 bits) {
    u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                 : (exponent ? 1024 + fraction : 2 * fraction) * F64((u64)(1023 + exponent - 25) << 52);
    return bits & 0x8000 ? -size : size;
}

u32 emu_half_bits(double exact) {
    if (exact != exact) return 0x7fff;
    u32 sign = signbit(exact) ? 0x8000 : 0;
    double size = fabs(exact);
    if (size < 0x1p-14) return sign | (u32)(size * 0x1p24);
    return sign | (isinf(size) ? 0x7c00 : (u32)((PUN(double, u64, size) >> 42) - ((1023 - 15) << 10)));
}

/* It has no infinity, and only one NaN of each sign. */
double emu_from_e4m3(u32 bits) {
    u32 exponent = bits >> 3 & 15, fraction = bits & 7;
    double size = (bits & 127) == 127 ? NAN : ((exponent ? 8 + fraction : 2 * fraction) << exponent) * 0x1p-10;
    return bits & 128 ? -size : size;
}

u32 emu_float8_bits(double value, int is_e4m3) {
    if (value != value) return 0x7f;
    int fraction_bits = is_e4m3 ? 3 : 2, least_exponent = is_e4m3 ? -6 : -14;
    double size = fmin(fabs(value), is_e4m3 ? 448 : 57344);
    int exponent = size < scalbn(1, least_exponent) ? least_exponent : ilogb(size);
    /* The leading 1 adds itself to the exponent's field, and so does a carry. */
    u32 units = rint(scalbn(size, fraction_bits - exponent));
    return (signbit(value) ? 128 : 0) | (((exponent - least_exponent) << fraction_bits) + units);
}

double emu_min_max(double a, double b, int maximum, int keep_nan) {
    if (a != a || b != b) return keep_nan ? NAN : a != a ? b : a;
    int a_is_less = a < b || (a == b && signbit(a)); /* -0 is less than +0 */
    return a_is_less == maximum ? b : a;
}

u32 emu_permute(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, selector >>= 4) {
        u8 byte = ((u64)b << 32 | a) >> 8 * (selector & 7);
        result |= (u32)(selector & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * place;
    }
    return result;
}

u64 emu_extract(u64 a, u32 position, u32 length, u32 bits, int is_signed) {
    position &= 255, length &= 255;
    u32 last = position + length - 1 < bits ? position + length - 1 : bits - 1;
    u64 sign = is_signed && length ? a >> last & 1 : 0, result = 0;
    for (u32 bit = 0; bit < bits; bit++)
        result |= (bit < length && position + bit < bits ? a >> (position + bit) & 1 : sign) << bit;
    return result;
}

u64 emu_insert(u64 a, u64 b, u32 position, u32 length, u32 bits) {
    position &= 255, length &= 255;
    for (u32 bit = 0; bit < length && position + bit < bits; bit++)
        b = (b & ~(1ull << (position + bit))) | (a >> bit & 1) << (position + bit);
    return b;
}

u64 emu_reverse(u64 a, u32 bits) {
    u64 result = 0;
    for (u32 bit = 0; bit < bits; bit++) result = result << 1 | (a >> bit & 1);
    return result;
}
