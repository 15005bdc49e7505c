/* Reading a call's shapes. The tables `tensors` and `dimensions`, and `sample_shapes`, come before this. */

/* What the shapes of a call decide. */
struct call {
    int64_t batch, dims[DIMS + 1]; /* the last is the spare rows of each cache */
    int64_t shapes[AXES + 1];      /* of one sample */
    struct extent extents[INPUTS + OUTPUTS];
    void *data[INPUTS + OUTPUTS];
    int is_in_place;
};

static int64_t size_in(const struct call *call, const struct tensor *tensor, int axis) {
    return call->shapes[tensor->first + axis] * (axis == tensor->batch_axis ? call->batch : 1);
}

static void add_shape_to_error(const int64_t *shape, int64_t rank) {
    add_to_error("(");
    for (int axis = 0; axis < rank && axis < MOST_AXES; axis++) add_to_error(axis ? ", " : ""), add_number_to_error(shape[axis]);
    add_to_error(")");
}

static int fail_by_rank(const struct tensor *tensor, const NAMED(tensor) *given) {
    fail(tensor->name), add_to_error(" must have the shape ("), add_to_error(tensor->sizes), add_to_error("), not ");
    return add_shape_to_error(given->shape, given->rank), 1;
}

static int fail_by_range(const struct dimension *its, int64_t size) {
    fail(its->name), add_to_error(" is "), add_number_to_error(size), add_to_error(" in "), add_to_error(tensors[its->tensor].name);
    add_to_error(", but the model was compiled for "), add_number_to_error(its->least), add_to_error(".."), add_number_to_error(its->most);
    if (its->step > 1) add_to_error(" in steps of "), add_number_to_error(its->step);
    return 1;
}

static void fill_shape(const struct call *call, int number, NAMED(tensor) *tensor) {
    tensor->rank = tensors[number].rank;
    for (int axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = size_in(call, &tensors[number], axis);
}

static int check_shape(const struct call *call, int number, const NAMED(tensor) *given) {
    NAMED(tensor) wanted;
    fill_shape(call, number, &wanted);
    int is_equal = given->rank == wanted.rank;
    for (int axis = 0; is_equal && axis < wanted.rank; axis++) is_equal = given->shape[axis] == wanted.shape[axis];
    if (is_equal) return 0;
    fail(tensors[number].name), add_to_error(" must have the shape "), add_shape_to_error(wanted.shape, wanted.rank);
    add_to_error(", not "), add_shape_to_error(given->shape, given->rank);
    int is_broadcast = DIMS && number < INPUTS && given->rank == wanted.rank;
    for (int axis = 0; is_broadcast && axis < wanted.rank; axis++)
        is_broadcast = given->shape[axis] == wanted.shape[axis] || given->shape[axis] == 1 || wanted.shape[axis] == 1;
    if (is_broadcast) add_to_error("; a size of 1 broadcasts only if the model or --dim fixes it at 1");
    return 1;
}

/* The batch, the dimensions and all shapes, from the inputs' shapes. */
static int read_inputs(struct call *call, const NAMED(tensor) *given) {
    if (!given) return fail("the list of tensors is NULL");
    for (int i = 0; i < INPUTS; i++)
        if (given[i].rank != tensors[i].rank) return fail_by_rank(&tensors[i], &given[i]);
    for (int i = 0; i < DIMS; i++) {
        const struct dimension *its = &dimensions[i];
        const NAMED(tensor) *source = &given[its->tensor];
        int64_t size = its->least;
        if (its->axis < 0) {
            if (!source->data || (source->rank && source->shape[0] != 1)) return fail(its->name), add_to_error(" must hold one value, which the shapes follow"), 1;
            size = *(const uint8_t *)source->data != 0;
        } else if (its->branch < 0 || its->branch == call->dims[0]) size = source->shape[its->axis];
        if (size < its->least || size > its->most || (size - its->least) % its->step) return fail_by_range(its, size);
        call->dims[i] = size / its->step;
    }
    call->dims[DIMS] = call->is_in_place = 0, call->batch = 1;
    const char *unmet = sample_shapes(call->dims, call->shapes);
    if (unmet) return fail("the model needs "), add_to_error(unmet), 1;
    for (int i = INPUTS - 1; i >= 0; i--)
        if (tensors[i].batch_axis >= 0) call->batch = given[i].shape[tensors[i].batch_axis];
    if (call->batch < 0 || call->batch > INT32_MAX) return fail("the batch is negative, or over 2^31 - 1");
    for (int i = 0; i < INPUTS; i++)
        if (check_shape(call, i, &given[i])) return 1;
    return 0;
}

static void find_extents(struct call *call) {
    for (int i = 0; i < INPUTS + OUTPUTS; i++) {
        struct extent *extent = &call->extents[i];
        *extent = (struct extent){ 1, tensors[i].element_bytes, tensors[i].batch_axis >= 0 };
        for (int axis = 0; axis < tensors[i].rank; axis++)
            *(axis < tensors[i].batch_axis ? &extent->outer : &extent->inner) *= call->shapes[tensors[i].first + axis];
    }
}

/* A cache's output may have spare rows. If it is in its input's memory, the input lies as the output does. */
static int read_shapes(struct call *call, const NAMED(tensor) *given) {
    if (read_inputs(call, given)) return 1;
    for (int i = INPUTS; i < INPUTS + OUTPUTS; i++) {
        const struct tensor *its = &tensors[i];
        if (its->past >= 0 && given[i].rank == its->rank && given[i].shape[its->grows] > size_in(call, its, its->grows) && !call->dims[DIMS])
            call->dims[DIMS] = given[i].shape[its->grows] - size_in(call, its, its->grows);
    }
    if (call->dims[DIMS] > MOST_SPARE_ROWS) return fail("a cache's spare rows may be at most "), add_number_to_error(MOST_SPARE_ROWS), 1;
    for (int i = INPUTS; i < INPUTS + OUTPUTS; i++) {
        if (tensors[i].past >= 0) call->shapes[tensors[i].first + tensors[i].grows] += call->dims[DIMS];
        if (check_shape(call, i, &given[i])) return 1;
    }
    find_extents(call);
    for (int i = 0; i < INPUTS + OUTPUTS; i++) {
        call->data[i] = given[i].data;
        if (tensors[i].past < 0 || !given[i].data || given[i].data != given[tensors[i].past].data) continue;
        call->extents[tensors[i].past] = call->extents[i];
        call->is_in_place = 1;
    }
    return 0;
}

/* For the calls that take only a batch. */
static int read_batch(struct call *call, int64_t batch, void *const *data) {
    if (DIMS) return fail("the model has symbolic dimensions, so it needs the call that takes shapes");
    if (!data) return fail("the model or the list of tensors is NULL");
    if (batch < 0 || (!HAS_BATCH && batch != 1)) return fail(HAS_BATCH ? "the batch is negative" : "the model's shapes are fixed, so `batch` must be 1");
    call->batch = batch, call->dims[DIMS] = call->is_in_place = 0;
    sample_shapes(call->dims, call->shapes);
    find_extents(call);
    for (int i = 0; i < INPUTS + OUTPUTS; i++) call->data[i] = data[i];
    return 0;
}

int NAMED(shapes)(NAMED(tensor) *given) {
    struct call call;
    if (read_inputs(&call, given)) return 1;
    for (int i = INPUTS; i < INPUTS + OUTPUTS; i++) fill_shape(&call, i, &given[i]);
    return 0;
}
