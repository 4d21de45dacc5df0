#define _GNU_SOURCE
#include "arena.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A few times the cost of sleeping and being woken. */
static const double SPIN_SECONDS = 200e-6;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Returns false if a signal cut the sleep short. */
static bool sleep_while(_Atomic uint32_t *word, uint32_t value, double seconds) {
    struct timespec timeout = {.tv_sec = (time_t)seconds};
    timeout.tv_nsec = (long)((seconds - (double)timeout.tv_sec) * 1e9);
    return syscall(SYS_futex, word, FUTEX_WAIT, value, &timeout, NULL, 0) == 0 || errno != EINTR;
}

static void wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* A rank is present while it locks its byte of the file. The kernel drops the lock when the
 * process ends, however it ends, and a forked child does not inherit it. */
static struct flock presence(int rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

size_t arena_bytes(int size) { return sizeof(struct shared) + (size_t)size * sizeof(struct seat); }

bool arena_open(struct arena *arena, int fd, int rank, int size, bool crowded) {
    struct flock lock = presence(rank);
    if (fcntl(fd, F_SETLK, &lock)) return false;
    void *memory =
        mmap(NULL, arena_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (memory == MAP_FAILED) return false;
    arena->shared = memory;
    arena->fd = fd;
    arena->rank = rank;
    arena->size = size;
    arena->crowded = crowded;
    return true;
}

void arena_leave(struct arena *arena) {
    if (arena->fd >= 0) close(arena->fd);
    arena->fd = -1;
}

void arena_unmap(struct arena *arena) {
    if (!arena->shared) return;
    arena_leave(arena);
    munmap(arena->shared, arena_bytes(arena->size));
}

bool arena_is_gone(const struct arena *arena, int rank) {
    struct flock lock = presence(rank);
    return rank != arena->rank && !fcntl(arena->fd, F_GETLK, &lock) && lock.l_type == F_UNLCK;
}

/* Yielding is only for a crowded host. Elsewhere it would hand the core to this rank's own
 * backward pass for a whole time slice, while the peer waits in the middle of a transfer. */
static bool spin_until(const struct arena *arena, condition *holds, const void *context) {
    for (double start = now(), spent = 0; spent < SPIN_SECONDS; spent = now() - start) {
        if (arena->crowded) sched_yield();
        for (int i = arena->crowded ? 1 : 16; i > 0; i--) {
            if (holds(context)) return true;
            cpu_relax();
        }
    }
    return false;
}

/* No wake-up is lost. The sleeper raises `sleepers`, reads the bell, then tests; the waker makes
 * the condition true, then reads `sleepers`. Either the test sees the condition, or the waker sees
 * the sleeper and moves the bell after it was read, and the futex then refuses to sleep. */
bool arena_await(struct arena *arena, condition *holds, const void *context, double timeout,
                 bool spin) {
    if (holds(context) || (spin && spin_until(arena, holds, context))) return true;
    struct seat *seat = seat_of(arena, arena->rank);
    seat->sleepers++;
    for (double end = now() + timeout; timeout > 0; timeout = end - now()) {
        uint32_t bell = seat->bell;
        if (holds(context) || !sleep_while(&seat->bell, bell, timeout)) break;
    }
    seat->sleepers--;
    return holds(context);
}

void arena_ring(struct arena *arena, int rank) {
    struct seat *seat = seat_of(arena, rank);
    if (!seat->sleepers) return;
    seat->bell++;
    wake(&seat->bell);
}

void arena_nudge(struct arena *arena) {
    if (atomic_exchange(&arena->nudged, 1)) return;
    wake(&arena->nudged);
    arena_ring(arena, arena->rank);
}

void arena_doze(struct arena *arena, double timeout) { sleep_while(&arena->nudged, 0, timeout); }
