/* The CPU that runs this code, or a WebAssembly machine. */
#pragma once
#include "extensions.h"

struct cpu { const struct target *target; const char *weights; char *arena; struct block memory; };

static const char *cpu_lack(const unsigned char *needs) {
#define REQUIRE(name, macro) \
    if (needs && *needs++ && !__builtin_cpu_supports(name)) return "this CPU lacks " name "; compile the model here, or with --cpu";
    EXTENSIONS(REQUIRE)
    return NULL;
}

static const char *cpu_open(void **state, const struct target *target, const char *weights, const char *choice) {
    (void)choice;
    if (cpu_lack(target->needs)) return cpu_lack(target->needs);
    struct cpu *cpu = *state = zeroed(sizeof *cpu);
    if (!cpu || !(cpu->arena = large(target->arena_bytes, &cpu->memory))) return "there is not enough memory";
    cpu->target = target;
    cpu->weights = weights;
    return NULL;
}

static const char *cpu_copy(void *state, uint64_t offset, void *host, size_t bytes, int to_device) {
    char *place = ((struct cpu *)state)->arena + offset;
    __builtin_memcpy(to_device ? place : host, to_device ? host : place, bytes);
    return NULL;
}

static const char *cpu_launch(void *state, int number, void *const *lent, const int64_t *sizes) {
    const struct cpu *cpu = state;
    const struct launch *launch = &cpu->target->launches[number];
    void *operands[MOST_OPERANDS + 2];
    for (int i = 0; i < launch->count; i++) {
        const struct operand *its = &launch->operands[i];
        if (its->space == SIZE) operands[i] = (void *)&sizes[its->as.offset];
        else if (its->space > WEIGHTS) operands[i] = (void *)&its->as;
        else if (its->tensor >= 0 && lent[its->tensor]) operands[i] = lent[its->tensor];
        else operands[i] = (its->space == ARENA ? cpu->arena : (char *)cpu->weights) + its->as.offset;
    }
    unsigned grid[3] = { grid_along(launch, sizes, 0), grid_along(launch, sizes, 1), grid_along(launch, sizes, 2) };
    operands[launch->count] = grid; /* for GPU kernels that are checked on the CPU */
    operands[launch->count + 1] = (void *)launch->block;
    const struct function *function = &cpu->target->functions[launch->function];
    return function->call(operands) ? function->failure : NULL;
}

static const char *cpu_wait(void *state) { (void)state; return NULL; }

static void cpu_close(void *state) {
    if (state) release(&((struct cpu *)state)->memory);
    __builtin_free(state);
}

static const struct device cpu_device = { cpu_open, cpu_copy, cpu_launch, cpu_wait, cpu_close, 1, NULL };
