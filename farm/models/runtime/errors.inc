/* The cause of this thread's last failure. */
static _Thread_local char last_error[1024];

static void add_to_error(const char *text) {
    size_t at = 0;
    while (last_error[at]) at++;
    while (*text && at < sizeof last_error - 1) last_error[at++] = *text++;
    last_error[at] = 0;
}

static void add_number_to_error(int64_t number) {
    char digits[24] = "", *start = digits + sizeof digits - 1;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--start = '0' + rest % 10; while (rest /= 10);
    if (number < 0) *--start = '-';
    add_to_error(start);
}

static int fail(const char *cause) {
    last_error[0] = 0;
    add_to_error(cause);
    return 1;
}

const char *NAMED(error)(void) { return last_error; }
