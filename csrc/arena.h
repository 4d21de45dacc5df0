/* The memory that the ranks of one host share, and how they wait for each other in it.
 * Every atomic is sequentially consistent, so the protocols hold on ARM as on x86. */
#ifndef HVDBIND_ARENA_H
#define HVDBIND_ARENA_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_RANKS = 512,
    LOG_BYTES = 1 << 20,
    SLOT_BYTES = 1 << 18,
    SLOTS = 2,
    CACHE_LINE = 64,
};

/* Two lines, because CPUs fetch them in pairs. */
#define ALONE _Alignas(2 * CACHE_LINE)

/* What one rank shows the others. Only its owner writes to it, the bell aside. */
struct seat {
    ALONE _Atomic uint32_t bell;
    _Atomic uint32_t sleepers;
    ALONE _Atomic uint64_t cursor;   /* how much of the log it has read */
    ALONE _Atomic uint64_t released; /* the last step whose slots it has done with */
    ALONE _Atomic int cpu;           /* where it last began a step */
    struct slot {
        ALONE _Atomic uint64_t step; /* the step that `data` belongs to */
        ALONE char data[SLOT_BYTES];
    } slots[SLOTS];
};

struct shared {
    ALONE _Atomic uint32_t writer; /* 1 + the rank that is appending to the log, or 0 */
    ALONE _Atomic uint64_t tail;
    ALONE char log[LOG_BYTES];
    struct seat seats[];
};

struct team {
    int size;
    int ranks[MAX_RANKS];
};

/* One process's view. */
struct arena {
    struct shared *shared;
    int fd, rank, size;
    bool crowded;            /* ranks outnumber cores: spinning would starve the awaited peer */
    _Atomic uint32_t nudged; /* another thread has work for the background thread */
    uint64_t oldest_cursor;  /* at most the slowest reader's cursor */
    uint64_t step;
    unsigned next_slot;
    struct team readers[SLOTS];
};

size_t arena_bytes(int size);

/* Maps `fd` and claims the rank's seat. Returns false and sets errno on failure. */
bool arena_open(struct arena *arena, int fd, int rank, int size, bool crowded);
void arena_leave(struct arena *arena);
void arena_unmap(struct arena *arena);
bool arena_is_gone(const struct arena *arena, int rank);

static inline struct seat *seat_of(const struct arena *arena, int rank) {
    return &arena->shared->seats[rank];
}

typedef bool condition(const void *context);

/* Waits until `holds`, a signal or the timeout, and returns whether it holds. Whoever makes it
 * hold must ring this rank afterwards. */
bool arena_await(struct arena *arena, condition *holds, const void *context, double timeout,
                 bool spin);
void arena_ring(struct arena *arena, int rank);

/* A nudge ends one doze, or one wait whose condition reads `nudged`. */
void arena_nudge(struct arena *arena);
void arena_doze(struct arena *arena, double timeout);

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
