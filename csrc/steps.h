/* The one move that all collectives are made of. In a step each member of a team fills a slot of
 * its own, reads the slots of the others, and releases them. Until it does, it may also overwrite
 * a part that was meant for it alone. */
#ifndef HVDBIND_STEPS_H
#define HVDBIND_STEPS_H

#include "arena.h"

struct turn {
    struct arena *arena;
    struct team team;
    int me; /* our index in the team */
    /* Called now and then while `rank` keeps us waiting. Returning false abandons the turn. */
    bool (*keep_waiting)(struct turn *turn, int rank);
    int lost;                     /* the member whose departure ended the turn, or -1 */
    char *slots[MAX_RANKS];       /* each member's slot in the current step */
};

/* Serials grow in the one order in which all ranks take their turns. Calls that share a serial
 * continue one turn. */
void turn_begin(struct turn *turn, uint64_t serial);

/* Starts a step and returns our slot to fill, or NULL if the turn has failed. */
char *step_begin(struct turn *turn);
/* Publishes our slot and finds everyone's. Returns false if the turn has failed. */
bool step_swap(struct turn *turn);
void step_release(struct turn *turn);

#endif
