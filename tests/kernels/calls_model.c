/* Reads 8 x 8 images from stdin, and writes their scores to stdout. */
#include <stdio.h>

#include "model.h"

int main(int count, char **arguments) {
    static float images[16][3][8][8], scores[16][10];
    tiny_model *model = tiny_open(arguments[count - 1], NULL);
    size_t batch = fread(images, sizeof *images, 16, stdin);
    if (!model || tiny_run(model, batch, &images[0][0][0][0], &scores[0][0])) return fputs(tiny_error(), stderr), 1;
    if (!tiny_run(model, 1, NULL, &scores[0][0]) || !tiny_run(model, -1, &images[0][0][0][0], &scores[0][0])) return 2;
    fwrite(scores, sizeof *scores, batch, stdout);
    fprintf(stderr, "on %s\n", tiny_target(model));
    tiny_report(model, stderr);
    tiny_close(model);
}
