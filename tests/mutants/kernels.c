/* Sound kernels for `mutations.py` to spoil. A blank line ends each. N is a multiple of neither 8 nor 64. */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

void largest(float *y, const float *x) {
    float best = -INFINITY;
    for (int i = 0; i < N; i++) best = x[i] > best ? x[i] : best;
    *y = best;
}

void smallest(float *y, const float *x) {
    float best = INFINITY;
    for (int i = 0; i < N; i++) best = x[i] < best ? x[i] : best;
    *y = best;
}

void where_largest(int32_t *y, const float *x) {
    int at = 0;
    for (int i = 1; i < N; i++) at = x[i] > x[at] ? i : at;
    *y = at;
}

void softmax(float *y, const float *x) {
    float top = x[0], sum = 0;
    for (int i = 1; i < N; i++) top = fmaxf(top, x[i]);
    for (int i = 0; i < N; i++) sum += y[i] = expf(x[i] - top);
    for (int i = 0; i < N; i++) y[i] /= sum;
}

void rms_norm(float *y, const float *x) {
    float sum = 0;
    for (int i = 0; i < N; i++) sum += x[i] * x[i];
    float scale = 1 / sqrtf(sum / N + 1e-6f);
    for (int i = 0; i < N; i++) y[i] = x[i] * scale;
}

void sigmoid(float *y, const float *x) {
    for (int i = 0; i < N; i++) y[i] = 1 / (1 + expf(-x[i]));
}

void shrink(float *y, const float *x) {
    for (int i = 0; i < N; i++) y[i] = copysignf(fmaxf(fabsf(x[i]) - 1.5f, 0), x[i]);
}

void relu6(float *y, const float *x) {
    for (int i = 0; i < N; i++) y[i] = fminf(fmaxf(x[i], 0), 6);
}

void sign(float *y, const float *x) {
    for (int i = 0; i < N; i++) y[i] = (x[i] > 0) - (x[i] < 0);
}

void pixel_sum(int32_t *y, const uint8_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 256; i++) sum += x[i];
    *y = sum;
}

void magnitudes(int32_t *y, const int8_t *x) {
    for (int i = 0; i < N; i++) y[i] = x[i] < 0 ? -x[i] : x[i];
}

void brighten(uint8_t *y, const uint8_t *x) {
    for (int i = 0; i < N; i++) y[i] = x[i] + 40 > 255 ? 255 : x[i] + 40;
}

void wide_sum(int64_t *y, const int32_t *x) {
    int64_t sum = 0;
    for (int i = 0; i < N; i++) sum += x[i];
    *y = sum;
}

void histogram(int32_t *y, const uint8_t *x) {
    memset(y, 0, 256 * sizeof *y);
    for (int i = 0; i < N; i++) y[x[i]]++;
}

void brightest(uint8_t *y, const uint8_t *x) {
    uint8_t best = 0;
    for (int i = 0; i < N; i++) best = x[i] > best ? x[i] : best;
    *y = best;
}
