void add(float *restrict z, const float *x, const float *y, int n) {
    for (int i = 0; i < n; i++) z[i] = x[i] + y[i];
}
