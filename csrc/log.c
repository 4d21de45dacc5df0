/* A record exists from the single store that moves `tail` past it, so a writer that is killed
 * leaves all of it or nothing, and its lock can simply be taken over. Bytes are overwritten only
 * once the cursor of every rank still present has passed them. */
#include "log.h"

#include <sched.h>
#include <string.h>

static size_t before_wrap(uint64_t position, size_t bytes) {
    size_t room = LOG_BYTES - position % LOG_BYTES;
    return bytes < room ? bytes : room;
}

static void put(struct shared *shared, uint64_t position, const void *from, size_t bytes) {
    size_t first = before_wrap(position, bytes);
    memcpy(shared->log + position % LOG_BYTES, from, first);
    memcpy(shared->log, (const char *)from + first, bytes - first);
}

static void get(const struct shared *shared, uint64_t position, void *to, size_t bytes) {
    size_t first = before_wrap(position, bytes);
    memcpy(to, shared->log + position % LOG_BYTES, first);
    memcpy((char *)to + first, shared->log, bytes - first);
}

/* Returns the rank that holds the lock: ours on success. */
static int try_lock(struct arena *arena) {
    const uint32_t me = (uint32_t)arena->rank + 1;
    uint32_t holder = 0;
    for (int attempt = 0; attempt < 256; attempt++) {
        holder = 0;
        if (atomic_compare_exchange_strong(&arena->shared->writer, &holder, me)) return arena->rank;
        if (attempt < 128) cpu_relax();
        else sched_yield();
    }
    const int rank = (int)holder - 1;
    bool taken = arena_is_gone(arena, rank) &&
                 atomic_compare_exchange_strong(&arena->shared->writer, &holder, me);
    return taken ? arena->rank : rank;
}

/* Returns a rank that has yet to read what a log ending at `end` overwrites, or APPENDED. */
static int find_laggard(struct arena *arena, uint64_t end) {
    if (end - arena->oldest_cursor <= LOG_BYTES) return APPENDED;
    uint64_t oldest = arena->shared->tail;
    for (int rank = 0; rank < arena->size; rank++) {
        uint64_t cursor = seat_of(arena, rank)->cursor;
        if (end - cursor <= LOG_BYTES) oldest = cursor < oldest ? cursor : oldest;
        else if (!arena_is_gone(arena, rank)) return rank;
    }
    arena->oldest_cursor = oldest;
    return APPENDED;
}

int log_append(struct arena *arena, const char *body, size_t bytes, bool last) {
    int obstacle = try_lock(arena);
    if (obstacle != arena->rank) return obstacle;
    struct shared *shared = arena->shared;
    const struct record record = {(uint32_t)bytes, (uint16_t)arena->rank, last};
    const uint64_t tail = shared->tail, end = tail + sizeof record + bytes;
    obstacle = find_laggard(arena, end);
    if (obstacle == APPENDED) {
        put(shared, tail, &record, sizeof record);
        put(shared, tail + sizeof record, body, bytes);
        shared->tail = end;
    }
    shared->writer = 0;
    if (obstacle == APPENDED)
        for (int rank = 0; rank < arena->size; rank++) arena_ring(arena, rank);
    return obstacle;
}

bool log_peek(const struct arena *arena, struct record *record) {
    uint64_t cursor = seat_of(arena, arena->rank)->cursor;
    if (cursor == arena->shared->tail) return false;
    get(arena->shared, cursor, record, sizeof *record);
    return true;
}

void log_take(struct arena *arena, const struct record *record, char *body) {
    struct seat *seat = seat_of(arena, arena->rank);
    uint64_t start = seat->cursor + sizeof *record;
    get(arena->shared, start, body, record->bytes);
    seat->cursor = start + record->bytes;
}

struct reader {
    const struct arena *arena;
    uint64_t position;
    bool background;
};

static bool has_news(const void *context) {
    const struct reader *reader = context;
    return reader->arena->shared->tail != reader->position ||
           (reader->background && reader->arena->nudged);
}

void log_await(struct arena *arena, uint64_t position, double timeout, bool background) {
    arena_await(arena, has_news, &(struct reader){arena, position, background}, timeout,
                !background);
}

static bool log_has(const struct shared *shared, uint64_t position, const char *text,
                    size_t bytes) {
    size_t first = before_wrap(position, bytes);
    return !memcmp(shared->log + position % LOG_BYTES, text, first) &&
           !memcmp(shared->log, text + first, bytes - first);
}

bool log_take_alike(struct arena *arena, const char *header, size_t common, size_t own_bytes,
                    char *own_parts) {
    struct seat *seat = seat_of(arena, arena->rank);
    struct reader reader = {arena, seat->cursor, false};
    const size_t bytes = common + own_bytes;
    bool seen[MAX_RANKS] = {false};
    for (int i = 0; i < arena->size; i++) {
        struct record record;
        if (!arena_await(arena, has_news, &reader, 0, true)) return false;
        get(arena->shared, reader.position, &record, sizeof record);
        const uint64_t start = reader.position + sizeof record;
        if (record.bytes != bytes || !record.last || seen[record.sender] ||
            !log_has(arena->shared, start, header, common))
            return false;
        seen[record.sender] = true;
        get(arena->shared, start + common, own_parts + record.sender * own_bytes, own_bytes);
        reader.position = start + bytes;
    }
    seat->cursor = reader.position;
    return true;
}
