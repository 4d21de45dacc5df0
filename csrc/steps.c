/* Why no rank ever reads a slot that is stale or being rewritten:
 *
 * Steps are numbered (serial, count), alike on all members, and each rank takes its steps in
 * rising order, whatever the team. A reader uses a slot only if it bears exactly the current
 * number, which the owner stores after the data. The owner refills it only when each reader of its
 * last use is gone, or has a `released` at or past that number, which it stores after reading.
 *
 * Nobody waits in a circle, as the lowest unfinished step waits for no later one. If a member goes
 * before releasing a step, every survivor that waits in that step or a later one of the turn sees
 * so, gives up and releases the whole turn. The slots then serve other teams as before. */
#define _GNU_SOURCE
#include "steps.h"

#include <sched.h>

enum { COUNT_BITS = 24 };
static const double PATIENCE_SECONDS = 0.05;

/* Compares modulo 2^64, so that numbers may wrap. */
static bool has_reached(uint64_t counter, uint64_t step) { return (int64_t)(counter - step) >= 0; }

struct expectation {
    struct seat *seat;
    uint64_t step;
};

static char *find_slot(const struct expectation *expected) {
    for (int i = 0; i < SLOTS; i++)
        if (expected->seat->slots[i].step == expected->step) return expected->seat->slots[i].data;
    return NULL;
}

static bool has_published(const void *expected) { return find_slot(expected); }

static bool has_released(const void *context) {
    const struct expectation *expected = context;
    return has_reached(expected->seat->released, expected->step);
}

/* Spinning for a peer that is on our own core would only keep it from running. */
static bool await_peer(struct arena *arena, condition *holds, const struct expectation *expected) {
    bool spin = arena->crowded || expected->seat->cpu != seat_of(arena, arena->rank)->cpu;
    return arena_await(arena, holds, expected, PATIENCE_SECONDS, spin);
}

static void ring_team(struct turn *turn) {
    for (int i = 0; i < turn->team.size; i++)
        if (i != turn->me) arena_ring(turn->arena, turn->team.ranks[i]);
}

static bool has_lost_a_member(struct turn *turn) {
    struct arena *arena = turn->arena;
    for (int i = 0; i < turn->team.size; i++) {
        int rank = turn->team.ranks[i];
        if (!arena_is_gone(arena, rank) || has_reached(seat_of(arena, rank)->released, arena->step))
            continue;
        turn->lost = rank;
        arena->step |= (1u << COUNT_BITS) - 1;
        step_release(turn);
        return true;
    }
    return false;
}

void turn_begin(struct turn *turn, uint64_t serial) {
    const uint64_t first = serial << COUNT_BITS;
    if ((turn->arena->step ^ first) >> COUNT_BITS) turn->arena->step = first;
    turn->lost = -1;
}

char *step_begin(struct turn *turn) {
    struct arena *arena = turn->arena;
    struct seat *seat = seat_of(arena, arena->rank);
    const int cpu = sched_getcpu();
    if (seat->cpu != cpu) seat->cpu = cpu;
    struct slot *slot = &seat->slots[arena->next_slot];
    struct team *readers = &arena->readers[arena->next_slot];
    for (int i = 0; i < readers->size; i++) {
        int rank = readers->ranks[i];
        const struct expectation expected = {seat_of(arena, rank), slot->step};
        while (!await_peer(arena, has_released, &expected) && !arena_is_gone(arena, rank))
            if (!turn->keep_waiting(turn, rank)) return NULL;
    }
    readers->size = turn->team.size;
    for (int i = 0; i < readers->size; i++) readers->ranks[i] = turn->team.ranks[i];
    arena->step++;
    return slot->data;
}

bool step_swap(struct turn *turn) {
    struct arena *arena = turn->arena;
    seat_of(arena, arena->rank)->slots[arena->next_slot].step = arena->step;
    arena->next_slot = (arena->next_slot + 1) % SLOTS;
    ring_team(turn);
    for (int i = 0; i < turn->team.size; i++) {
        int rank = turn->team.ranks[i];
        const struct expectation expected = {seat_of(arena, rank), arena->step};
        while (!await_peer(arena, has_published, &expected))
            if (has_lost_a_member(turn) || !turn->keep_waiting(turn, rank)) return false;
        turn->slots[i] = find_slot(&expected);
    }
    return true;
}

void step_release(struct turn *turn) {
    seat_of(turn->arena, turn->arena->rank)->released = turn->arena->step;
    ring_team(turn);
}
