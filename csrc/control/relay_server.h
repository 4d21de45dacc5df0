// A relay's loop: its sockets and its clock. It never blocks on a write.
//
// One thread calls `run`, and any thread may call the rest. The server takes connections whose
// peers have proved the job's secret, and closes them when it is done with them.
#pragma once

#include <atomic>
#include <mutex>

#include "base/descriptor.h"
#include "control/relay.h"

namespace hvdbind {

class RelayServer {
  public:
    // The root has no parent, and gives -1.
    RelayServer(const RelayPlace& place, int parent_fd);

    void admit(int fd, Ranks ranks, std::string host);

    // Lets it end once its last child has left.
    void release();

    // Returns true when it has ended. It also returns, with false, whenever it has something to
    // tell: that it has met all of its children, or has a complaint.
    bool run();

    bool has_met_all() const { return relay_.has_met_all(); }  // between calls of `run`

    // What was wrong with the records for which it has ended connections. Between calls of `run`.
    std::vector<Fault> take_complaints() { return std::exchange(complaints_, {}); }

  private:
    struct Connection {
        Connection(int fd, Neighbour* peer) : socket(fd), link(fd), neighbour(peer) {}

        Descriptor socket;
        Link link;
        Neighbour* neighbour;
        bool awaits_room = false;
    };

    struct Newcomer {
        std::unique_ptr<Connection> connection;
        Ranks ranks;
        std::string host;
    };

    void turn();
    void watch(int operation, int fd, Connection* connection, bool for_room) const;
    void admit_newcomers(double time);
    void read_parent(Connection& connection, double time);
    void read_child(Connection& connection, double time);
    void write_all();

    Relay relay_;
    const double tick_seconds_;
    double next_tick_ = 0;
    const Descriptor poller_;
    const Doorbell doorbell_;
    std::vector<std::unique_ptr<Connection>> connections_;
    std::vector<Fault> complaints_;

    std::mutex mutex_;  // for the newcomers
    std::vector<Newcomer> newcomers_;
    std::atomic<bool> is_released_{false};
};

}  // namespace hvdbind
