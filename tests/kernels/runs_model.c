/* WEIGHTS OUTPUT_BYTES: runs one sample from stdin to stdout, and names the target on stderr. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(int count, char **words) {
    static _Alignas(64) char input[1 << 20], output[1 << 20];
    model_model *model = count == 3 && fread(input, 1, sizeof input, stdin) ? model_open(words[1], NULL) : NULL;
    if (!model || model_call(model, 1, (void *[]){input, output})) return fputs(model_error(), stderr), 1;
    fwrite(output, 1, atoi(words[2]), stdout);
    fputs(model_target(model), stderr);
    model_close(model);
}
