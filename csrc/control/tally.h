// The requests under one key, as the matcher and the relays add them up. It is not thread-safe.
#pragma once

#include <forward_list>

#include "base/table.h"
#include "control/records.h"

namespace hvdbind {

// The ranks that have one plan, or that refuse the op for one reason.
struct Faction {
    Ranks ranks;
    PlanId plan;
    bool refuses;
    std::string reason;
};

struct Tally : Keyed {
    Ranks present;
    Bytes shares;
    Bytes data;
    std::forward_list<Faction> factions;  // empty for as long as all ranks agree on `plan`
    PlanId plan{};
    uint32_t carried = 0;
    uint32_t sharers = 0;
    Kind kind = Kind::barrier;
    uint8_t flags = 0;

    void begin(const Request& first) {
        present.clear();
        shares.clear();
        data.clear();
        factions.clear();
        plan = first.plan;
        carried = sharers = 0;
        kind = first.kind;
        flags = 0;
    }

    void add(const Ranks& senders, const Request& request) {
        require(!senders.intersects(present), "a rank has requested an op twice");
        const bool refuses = (request.flags & REFUSED) != 0;
        if (refuses || request.plan != plan || !factions.empty())
            faction_of(request.plan, refuses, request.text).ranks |= senders;
        present |= senders;
        flags |= request.flags & ~REFUSED;
        carried += request.carried;
        sharers += request.sharers;
        shares.append(request.shares);
        data.append(request.data);
    }

    bool has_all_data() const {
        return factions.empty() && static_cast<int>(carried) == present.count();
    }

  private:
    Faction& faction_of(const PlanId& id, bool refuses, View reason) {
        if (factions.empty() && !present.empty()) factions.push_front({present, plan, false, {}});
        auto last = factions.before_begin();
        for (auto each = factions.begin(); each != factions.end(); last = each++)
            if (each->refuses == refuses && (refuses ? each->reason == reason : each->plan == id))
                return *each;
        return *factions.insert_after(last, {{}, id, refuses, std::string(reason)});
    }
};

}  // namespace hvdbind
