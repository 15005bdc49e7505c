/* LIBRARY FUNCTION FILE...: calls the function on the files' contents, in place. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **words) {
    void *a[12] = {0}, *library = dlopen(words[1], RTLD_NOW);
    void (*function)(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *);
    if (!library || !(function = dlsym(library, words[2]))) return fputs(dlerror(), stderr), 1;
    if (count - 3 > 12) return fputs("too many files", stderr), 1;
    for (int i = 3; i < count; i++) {
        int file = open(words[i], O_RDWR);
        a[i - 3] = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
}
