#include <stdio.h>

int twice_check(void **buffers, const unsigned grid[3], const unsigned block[3]);
int thrice_check(void **buffers, const unsigned grid[3], const unsigned block[3]);

int main(void) {
    int x[] = {1, 2, 3, 4};
    void *buffers[] = {x};
    int fault = twice_check(buffers, (unsigned[]){2, 1, 1}, (unsigned[]){2, 1, 1});
    fault |= thrice_check(buffers, (unsigned[]){1, 1, 1}, (unsigned[]){3, 1, 1});
    printf("%d %d %d %d\n", x[0], x[1], x[2], x[3]);
    return fault;
}
