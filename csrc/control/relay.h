// One relay, apart from its sockets and its clock. It is not thread-safe.
//
// Requests go up through a merger, and responses come down to the children that they concern. The
// root gives what it has merged to the matcher. At every tick a relay also speaks to the relays
// beside it, and to the ranks that are waiting, so that one which is stopped can be named.
#pragma once

#include <list>

#include "control/control.h"
#include "control/link.h"
#include "control/matcher.h"
#include "control/merger.h"

namespace hvdbind {

// A child, or the parent.
struct Neighbour {
    Ranks ranks;       // those that depend on it
    std::string host;  // of a relay. A rank has none
    double heard = 0;
    RanksByText silent{};  // the relays beyond it that it has found silent
    FrameWriter out{};
    FrameReader in{};
};

struct RelayPlace {
    int size = 0;  // of the job
    Ranks own;     // the ranks of its host
    Ranks below;   // with those of the hosts under it
    std::optional<std::string> parent_host;
    double tick_seconds = 0;
};

class Relay final : private Merger::Outlet {
  public:
    Relay(RelayPlace place, double now);

    Neighbour* parent() { return parent_ ? &*parent_ : nullptr; }
    bool has_children() const { return !children_.empty(); }
    bool has_met_all() const { return absent_.empty(); }

    // Returns null for ranks that are not expected here. Only a relay has a `host`.
    Neighbour* admit(const Ranks& ranks, std::string host, double now);

    // These two act on the frames that have arrived. After a BadRecord the caller ends that
    // connection. The second throws DroppedOut if a relay above this one has lost its parent.
    void read_child(Neighbour& child, double now);
    void read_parent(double now);

    void lose_child(Neighbour& child, double now);

    // Tells the children why it is about to end.
    void fail(const Fault& fault);

    // Ends the frames that the calls since the last one have begun. The root fuses what they hold.
    void flush();

    void tick(double now);

  private:
    void pass_up(const Ranks& senders, const Request& request) override;
    void pass_down(const Response& response, View bytes);
    void check(const Ranks& senders, const Request& request) const;
    void add_silent(const Neighbour& neighbour, double now, RanksByText& silent) const;

    const RelayPlace place_;
    const Ranks everyone_;
    Ranks absent_;
    std::optional<Neighbour> parent_;
    std::list<Neighbour> children_;
    Merger merger_;
    Status status_;  // the parent's latest

    // Only the root uses these.
    Matcher matcher_;
    uint64_t last_number_ = 0;
    Responses decided_;

    // Memory that is kept between calls.
    Ranks senders_;
    Response response_;
    Bytes encoded_;
};

}  // namespace hvdbind
