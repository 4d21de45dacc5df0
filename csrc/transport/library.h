// What a library such as Gloo or MPI must do to carry a job's data between hosts.
// Only the thread that drives the engine may call it. Any call may throw RankLost or DroppedOut.
#pragma once

#include "transport/transport.h"

namespace hvdbind {

// Bytes to send to a peer, or the place for those that come from it.
struct Part {
    int peer;
    const char* address;
    size_t bytes;
};

class Library {
  public:
    virtual ~Library() = default;

    // Whether it has an allreduce of its own, which is the faster for large float tensors.
    virtual bool can_sum() const = 0;

    // Each begins the one exchange under way. Parts between two ranks pair up in order, and a sum
    // is in place and among all of the job's ranks.
    virtual void start(const std::vector<Part>& sends, const std::vector<Part>& receives) = 0;
    virtual void start_sum(char* address, size_t bytes, Dtype dtype) = 0;

    // Waits for a short while, and returns whether the exchange has ended.
    virtual bool finish() = 0;

    // As those of a Transport. `recover` and `abandon` also end the library's work for good.
    virtual void begin(const Group& group, Serial serial) = 0;
    virtual void end() = 0;
    virtual int recover() = 0;
    virtual void abandon() = 0;
    virtual int blame() = 0;
};

}  // namespace hvdbind
