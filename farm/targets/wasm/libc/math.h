#pragma once

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define M_E 2.718281828459045
#define M_LN2 0.6931471805599453
#define M_LOG2E 1.4426950408889634
#define M_PI 3.141592653589793
#define M_SQRT1_2 0.7071067811865476
#define M_SQRT2 1.4142135623730951

#define isnan(x) __builtin_isnan(x)
#define isinf(x) __builtin_isinf(x)
#define isfinite(x) __builtin_isfinite(x)

/* These are instructions. */
double sqrt(double), fabs(double), floor(double), ceil(double), trunc(double), rint(double), copysign(double, double);
float sqrtf(float), fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float), copysignf(float, float);

double exp(double), expm1(double), log(double), tanh(double), erf(double), fmin(double, double), fmax(double, double);
float expf(float), expm1f(float), logf(float), tanhf(float), erff(float), fminf(float, float), fmaxf(float, float);
double sin(double), cos(double), pow(double, double);
float sinf(float), cosf(float), powf(float, float);
