#include "control/deadlocks.h"

namespace hvdbind {

void Deadlocks::note(int rank, Waiting note) {
    sites_.erase(rank);
    blocked_.erase(rank);
    if (!note.site.empty()) sites_[rank] = note.site;
    if (!note.key.empty()) blocked_[rank] = std::move(note);
}

bool Deadlocks::needs_new_stamp(int rank) const {
    const auto own = blocked_.find(rank);
    if (own == blocked_.end() || !holds(own->second)) return true;
    return std::any_of(blocked_.begin(), blocked_.end(), [&](const auto& other) {
        const Waiting& note = own->second;
        return note.missing.has(other.first) && other.second.last_request > note.as_of;
    });
}

Deadlocks::Circle Deadlocks::take_circle(uint64_t number) {
    Ranks stuck;
    for (const auto& [rank, note] : blocked_)
        if (holds(note)) stuck.add(rank);
    const auto needs_a_stuck_rank = [&](const Waiting& note) {
        bool needs = false;
        (note.missing & stuck).for_each([&](int other) {
            needs = needs || blocked_.at(other).last_request <= note.as_of;
        });
        return needs;
    };
    for (Ranks before; before != stuck;) {
        before = stuck;
        before.for_each([&](int rank) {
            if (!needs_a_stuck_rank(blocked_.at(rank))) stuck -= Ranks::only(rank);
        });
    }
    Circle circle;
    stuck.for_each([&](int rank) {
        const Waiting& note = circle.ops.emplace_back(blocked_.at(rank));
        circle.fault.parts.push_back({Cause::deadlock, rank, note.missing, note.site, note.title});
    });
    if (!stuck.empty()) forget_all(number);
    return circle;
}

// A note that is on its way may have been stamped before that event, and is void too.
void Deadlocks::forget_all(uint64_t number) { void_before_ = number; }

RanksByText Deadlocks::call_sites() const {
    RanksByText callers;
    for (const auto& [rank, site] : sites_) callers[site].add(rank);
    return callers;
}

}  // namespace hvdbind
