#include "collectives.h"

#include <string.h>

/* Up to here, one synchronisation fewer is worth each member reducing everything. */
enum { SMALL_BYTES = 16 << 10 };

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* How much of a run of `total` bytes lies in the `width` bytes from `start`. */
static size_t clip(size_t total, size_t start, size_t width) {
    return start < total ? smaller(total - start, width) : 0;
}

static size_t largest(const size_t *sizes, size_t count) {
    size_t most = 0;
    for (size_t i = 0; i < count; i++) most = sizes[i] > most ? sizes[i] : most;
    return most;
}

/* A slot has one lane for each member. Whole cache lines, so no element is ever split. */
static size_t lane_bytes(const struct turn *turn) {
    return SLOT_BYTES / (size_t)turn->team.size / CACHE_LINE * CACHE_LINE;
}

static void copy(char *to, size_t to_offset, const char *from, size_t from_offset, size_t bytes) {
    if (bytes && to + to_offset != from + from_offset)
        memcpy(to + to_offset, from + from_offset, bytes);
}

/* The part of one span that begins at byte `start` of the stream, at most `limit` long. */
static struct span piece_at(const struct stream *stream, size_t start, size_t limit) {
    size_t low = 0, high = stream->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (stream->spans[middle].start <= start) low = middle;
        else high = middle;
    }
    const struct span *span = &stream->spans[low];
    size_t skip = start - span->start;
    return (struct span){span->source + skip, span->target + skip, start,
                         smaller(span->bytes - skip, limit)};
}

/* Visits the stream's `width` bytes from `start`, each `piece` being `done` bytes in. */
#define EACH_PIECE(stream, start, width)                                                 \
    for (size_t done = 0, length = clip((stream)->bytes, start, width); done < length;   \
         done = length)                                                                  \
        for (struct span piece;                                                          \
             done < length && (piece = piece_at(stream, (start) + done, length - done), true); \
             done += piece.bytes)

static void pack(char *slot, const struct stream *stream, size_t start, size_t width) {
    EACH_PIECE(stream, start, width) memcpy(slot + done, piece.source, piece.bytes);
}

static void unpack(const char *slot, const struct stream *stream, size_t start, size_t width) {
    EACH_PIECE(stream, start, width) memcpy(piece.target, slot + done, piece.bytes);
}

/* Reduces our own bytes with those at `offset` in the other members' slots. */
static void reduce_slots(const struct turn *turn, const struct reduction *how, char *out,
                         const char *own, size_t offset, size_t bytes) {
    const char *inputs[MAX_RANKS];
    for (int i = 0; i < turn->team.size; i++)
        inputs[i] = i == turn->me ? own : turn->slots[i] + offset;
    how->run(how, out, inputs, turn->team.size, bytes);
}

static void reduce_stream(const struct turn *turn, const struct reduction *how,
                          const struct stream *stream, size_t start, size_t width, size_t offset) {
    EACH_PIECE(stream, start, width)
        reduce_slots(turn, how, piece.target, piece.source, offset + done, piece.bytes);
}

static bool allreduce_small(struct turn *turn, const struct stream *stream,
                            const struct reduction *how) {
    char *slot = step_begin(turn);
    if (!slot) return false;
    pack(slot, stream, 0, stream->bytes);
    if (!step_swap(turn)) return false;
    reduce_stream(turn, how, stream, 0, stream->bytes, 0);
    step_release(turn);
    return true;
}

/* Each member reduces one lane of the chunk and writes the result over the inputs that it read.
 * Their cache lines then change cores twice, where a slot of its own would make it four times. */
static bool allreduce_chunk(struct turn *turn, const struct stream *stream,
                            const struct reduction *how, size_t start, size_t lane) {
    const size_t members = (size_t)turn->team.size, me = (size_t)turn->me;
    char *slot = step_begin(turn);
    if (!slot) return false;
    for (size_t i = 0; i < members; i++)
        if (i != me) pack(slot + i * lane, stream, start + i * lane, lane);
    if (!step_swap(turn)) return false;
    reduce_stream(turn, how, stream, start + me * lane, lane, me * lane);
    EACH_PIECE(stream, start + me * lane, lane)
        for (size_t i = 0; i < members; i++)
            if (i != me) memcpy(turn->slots[i] + me * lane + done, piece.target, piece.bytes);
    step_release(turn);

    if (!step_begin(turn) || !step_swap(turn)) return false; /* empty: all have written back */
    step_release(turn);
    for (size_t i = 0; i < members; i++)
        if (i != me) unpack(slot + i * lane, stream, start + i * lane, lane);
    return true;
}

bool allreduce(struct turn *turn, const struct stream *stream, const struct reduction *how) {
    const size_t members = (size_t)turn->team.size;
    if (members == 1) {
        reduce_stream(turn, how, stream, 0, stream->bytes, 0);
        return true;
    }
    if (stream->bytes <= SMALL_BYTES) return allreduce_small(turn, stream, how);
    for (size_t start = 0, lane; start < stream->bytes; start += lane * members) {
        size_t lines_each = (stream->bytes - start - 1) / (members * CACHE_LINE) + 1;
        lane = smaller(lines_each * CACHE_LINE, lane_bytes(turn));
        if (!allreduce_chunk(turn, stream, how, start, lane)) return false;
    }
    return true;
}

bool broadcast(struct turn *turn, const struct stream *stream, int root_index) {
    const bool root = turn->me == root_index;
    for (size_t start = 0; start < stream->bytes; start += SLOT_BYTES) {
        char *slot = step_begin(turn);
        if (!slot) return false;
        if (root) pack(slot, stream, start, SLOT_BYTES);
        if (!step_swap(turn)) return false;
        if (root)
            EACH_PIECE(stream, start, SLOT_BYTES)
                copy(piece.target, 0, piece.source, 0, piece.bytes);
        else
            unpack(turn->slots[root_index], stream, start, SLOT_BYTES);
        step_release(turn);
    }
    return true;
}

bool allgather(struct turn *turn, const char *source, char *target, const size_t *sizes) {
    const size_t members = (size_t)turn->team.size, most = largest(sizes, members);
    for (size_t start = 0; start < most; start += SLOT_BYTES) {
        char *slot = step_begin(turn);
        if (!slot) return false;
        copy(slot, 0, source, start, clip(sizes[turn->me], start, SLOT_BYTES));
        if (!step_swap(turn)) return false;
        for (size_t i = 0, share = 0; i < members; share += sizes[i++])
            copy(target, share + start, turn->slots[i], 0, clip(sizes[i], start, SLOT_BYTES));
        step_release(turn);
    }
    return true;
}

/* One step in which each other member gets the next lane of its share of `source`.
 * `own` is set to where our own share starts. */
static bool deal(struct turn *turn, const char *source, const size_t *sizes, size_t start,
                 size_t *own) {
    const size_t lane = lane_bytes(turn);
    char *slot = step_begin(turn);
    if (!slot) return false;
    for (size_t i = 0, share = 0; i < (size_t)turn->team.size; share += sizes[i++]) {
        if (i == (size_t)turn->me) *own = share;
        else copy(slot, i * lane, source, share + start, clip(sizes[i], start, lane));
    }
    return step_swap(turn);
}

bool reducescatter(struct turn *turn, const char *source, char *target, const size_t *sizes,
                   const struct reduction *how) {
    const size_t lane = lane_bytes(turn), me = (size_t)turn->me;
    const size_t most = largest(sizes, (size_t)turn->team.size);
    for (size_t start = 0, own = 0; start < most; start += lane) {
        if (!deal(turn, source, sizes, start, &own)) return false;
        size_t bytes = clip(sizes[me], start, lane);
        if (bytes) reduce_slots(turn, how, target + start, source + own + start, me * lane, bytes);
        step_release(turn);
    }
    return true;
}

bool alltoall(struct turn *turn, const char *source, char *target, const size_t *sizes) {
    const size_t lane = lane_bytes(turn), me = (size_t)turn->me, members = (size_t)turn->team.size;
    const size_t most = largest(sizes, members * members);
    for (size_t start = 0, own = 0; start < most; start += lane) {
        if (!deal(turn, source, sizes + me * members, start, &own)) return false;
        for (size_t i = 0, share = 0; i < members; share += sizes[i++ * members + me]) {
            size_t bytes = clip(sizes[i * members + me], start, lane);
            if (i == me) copy(target, share + start, source, own + start, bytes);
            else copy(target, share + start, turn->slots[i], me * lane, bytes);
        }
        step_release(turn);
    }
    return true;
}
