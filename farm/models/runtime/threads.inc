/* Calls of one model take turns, and the child of a fork gets locks and threads that work. */
#ifdef __wasm__
struct lock { int unused; };
static void lock_open(struct lock *lock) { (void)lock; }
static void lock_close(struct lock *lock) { (void)lock; }
static int lock_take(struct lock *lock) { return (void)lock, 0; }
static void lock_give(struct lock *lock) { (void)lock; }
static void lock_globals(void) {}
static void unlock_globals(void) {}
static int is_driver_lost(int target) { return (void)target, 0; }
static void start_driver(int target) { (void)target; }
#else
#include <pthread.h>

struct lock { pthread_mutex_t mutex; struct lock *next; int was_taken; /* by a thread that a fork left behind */ };

static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static struct lock *locks;
static enum { UNUSED, STARTED, LOST } drivers[sizeof targets / sizeof *targets];

static void before_fork(void) {
#ifdef _OPENMP
    /* The child would wait for ever for this thread's team. Once that is dismissed, each side forms a new one. */
    enum { SOFT = 1 };
    extern int omp_pause_resource_all(int) __attribute__((weak));
    if (omp_pause_resource_all) omp_pause_resource_all(SOFT);
#endif
    pthread_mutex_lock(&listing);
}

static void in_parent(void) { pthread_mutex_unlock(&listing); }

static void in_child(void) {
    for (struct lock *lock = locks; lock; lock = lock->next) {
        lock->was_taken |= pthread_mutex_trylock(&lock->mutex) != 0;
        pthread_mutex_init(&lock->mutex, NULL);
    }
    for (size_t i = 0; i < sizeof drivers / sizeof *drivers; i++)
        if (drivers[i] == STARTED) drivers[i] = LOST;
    pthread_mutex_unlock(&listing);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

static void lock_globals(void) { pthread_mutex_lock(&listing); }

static void unlock_globals(void) { pthread_mutex_unlock(&listing); }

static void lock_open(struct lock *lock) {
    pthread_mutex_init(&lock->mutex, NULL);
    pthread_mutex_lock(&listing);
    lock->next = locks, locks = lock;
    pthread_mutex_unlock(&listing);
}

static void lock_close(struct lock *lock) {
    pthread_mutex_lock(&listing);
    struct lock **link = &locks;
    while (*link != lock) link = &(*link)->next;
    *link = lock->next;
    pthread_mutex_unlock(&listing);
    pthread_mutex_destroy(&lock->mutex);
}

/* Gives whether a fork cut the last call short. */
static int lock_take(struct lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    int was_taken = lock->was_taken;
    lock->was_taken = 0;
    return was_taken;
}

static void lock_give(struct lock *lock) { pthread_mutex_unlock(&lock->mutex); }

/* A GPU's driver has threads and handles that no child inherits, and a call of it may never return. */
static int is_driver_lost(int target) { return __atomic_load_n(&drivers[target], __ATOMIC_RELAXED) == LOST; }

static void start_driver(int target) { __atomic_store_n(&drivers[target], STARTED, __ATOMIC_RELAXED); }
#endif
