/* Gives the tokens 0 to 5 to a compiled decoder, four and then one by one, in one cache. It prints the last result. */
#include <stdio.h>

#include "model.h"

int main(int count, char **words) {
    enum { ROOM = 10 };
    int64_t tokens[] = { 0, 1, 2, 3, 4, 5 };
    float mask[6] = { 0 }, cache[2 * ROOM * 4], y[2 * 4 * 4];
    model_model *model = count > 1 ? model_open(words[1], NULL) : NULL;
    for (int kept = 0, added = 4; kept < 6; kept += added, added = 1) {
        model_tensor tensors[5] = {
            { tokens + kept, 2, { 1, added } }, { mask, 2, { 1, kept + added } }, { cache, 4, { 1, 2, kept, 4 } }, { y }, { cache },
        };
        if (model_shapes(tensors) || tensors[4].shape[2] != kept + added) return 1;
        tensors[4].shape[2] = ROOM;
        if (model_call_shaped(model, tensors)) return puts(model_error()), 2;
        tensors[3].shape[2]++;
        if (kept == 5 && model_call_shaped(model, tensors)) fprintf(stderr, "%s\n", model_error());
    }
    if (model_call(model, 1, (void *[]){ tokens, mask, cache, y, cache })) fprintf(stderr, "%s\n", model_error());
    fwrite(y, sizeof *y, 8, stdout);
    model_close(model);
    return 0;
}
