/* Runs one handle on two threads, and in children that are forked meanwhile. It gives 0 if every answer is right. */
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

enum { SIZE = 64 * 256, RUNS = 30 };
static model_model *model;
static float inputs[2][SIZE], expected[2][SIZE];

static int is_wrong(int which) {
    float found[SIZE];
    return model_run(model, inputs[which], found) || memcmp(found, expected[which], sizeof found);
}

static void *keep_running(void *wrong) {
    for (int i = 0; i < RUNS; i++) *(int *)wrong |= is_wrong(1);
    return NULL;
}

int main(int count, char **arguments) {
    if (!(model = model_open(arguments[count - 1], NULL))) return 1;
    for (int which = 0; which < 2; which++) {
        for (int i = 0; i < SIZE; i++) inputs[which][i] = i % (7 + which) - 3;
        if (model_run(model, inputs[which], expected[which])) return 2;
    }
    int wrong[2] = { 0 }, status;
    pthread_t other;
    pthread_create(&other, NULL, keep_running, &wrong[1]);
    for (int i = 0; i < RUNS; i++) {
        wrong[0] |= is_wrong(0);
        if (i % 10) continue;
        if (!fork()) alarm(30), _exit(is_wrong(0));
        wrong[0] |= wait(&status) < 0 || status;
    }
    pthread_join(other, NULL);
    model_close(model);
    return wrong[0] || wrong[1] ? 3 : 0;
}
