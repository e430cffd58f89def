// A thread pool for cores that are shared with other services. Unlike an OpenMP barrier, a job waits only
// for tasks that were begun, never for a helper that the system has not scheduled.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "simd.h"

#define POLLS_BEFORE_SLEEP 2000  // long enough to bridge the Python between two kernels
#define SPIN_SECONDS 300e-6       // a helper that takes longer has probably lost its core
#define STACK_BYTES (4 << 20)     // attention takes up to 0.5 MiB at head size 512, above some defaults

static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static _Atomic int64_t unclaimed, unfinished, sleepers;
static task_function current_function;
static const void *current_job;
static int64_t current_count, helpers;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void claim_tasks(void) {
    int64_t left = unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) continue;
        current_function(current_job, current_count - left);  // the job cannot end while we hold a task
        unfinished--;
        left = unclaimed;
    }
}

static void *help(void *unused) {
    for (;;) {
        for (int polls = 0; unclaimed == 0 && polls < POLLS_BEFORE_SLEEP; polls++) sched_yield();
        if (unclaimed == 0) {
            pthread_mutex_lock(&sleep_lock);
            sleepers++;
            while (unclaimed == 0) pthread_cond_wait(&wake, &sleep_lock);
            sleepers--;
            pthread_mutex_unlock(&sleep_lock);
        }
        claim_tasks();
    }
    return unused;
}

void start_threads(int64_t threads) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (helpers + 1 < threads && pthread_create(&thread, &attributes, help, NULL) == 0) helpers++;
    pthread_attr_destroy(&attributes);
}

int64_t thread_count(void) { return helpers + 1; }

static pthread_key_t memory_key;
static __attribute__((constructor)) void free_memory_with_its_thread(void) {
    pthread_key_create(&memory_key, free);
}

void *thread_memory(int64_t bytes) {
    static _Thread_local int64_t held;
    if (bytes > held) {
        free(pthread_getspecific(memory_key));
        void *memory = aligned_alloc(64, held = CEIL_DIV(bytes, 64) * 64);
        if (!memory || pthread_setspecific(memory_key, memory)) {
            fputs("transom: no memory is left for a kernel's operands\n", stderr);
            abort();
        }
    }
    return pthread_getspecific(memory_key);
}

void run_tasks(task_function function, const void *job, int64_t count) {
    if (count == 1) {
        function(job, 0);
        return;
    }
    pthread_mutex_lock(&one_job);
    current_function = function, current_job = job, current_count = count;
    unfinished = count;
    unclaimed = count;
    if (sleepers) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    claim_tasks();
    // Yielding at once would cost a whole time slice per kernel whenever another process wants this core.
    for (double began = seconds(); unfinished;)
        if (seconds() - began > SPIN_SECONDS) sched_yield();
    pthread_mutex_unlock(&one_job);
}
