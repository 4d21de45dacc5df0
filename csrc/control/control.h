// How a rank reaches the matcher: requests go in, and responses come out in one order for the job.
//
// Only the thread that drives the engine may use it, except where a method says otherwise.
#pragma once

#include "control/records.h"

namespace hvdbind {

// This rank can no longer take part in the job.
struct DroppedOut : std::exception {
    explicit DroppedOut(Fault why) : fault(std::move(why)) {}
    Fault fault;
};

enum class Sleeper : uint8_t { waiter, background };

// Who keeps posted events from going out.
struct Obstacle {
    int rank = NOBODY;
    std::string relay{};  // its host

    explicit operator bool() const { return rank != NOBODY || !relay.empty(); }
};

class Control {
  public:
    virtual ~Control() = default;

    // The most bytes that should go with a request, if that many ranks send data that stays apart.
    // Any thread may ask.
    virtual size_t payload_limit(int senders) const = 0;

    virtual void post(const Request& request) = 0;

    // Sends what it can without blocking. Returns whether that was all.
    virtual bool flush() = 0;
    virtual Obstacle obstacle() const = 0;

    // Adds what has been decided since the last call. Returns whether anything concerned this rank.
    virtual bool read(Responses& out) = 0;

    // For several calls a second.
    virtual Status tick() = 0;

    // Whether news came within a few microseconds. It never sleeps.
    virtual bool await_briefly() = 0;

    // Returns true once there may be something to read, or `wake` was called for this sleeper. It
    // returns false after a signal or the timeout. The background thread need not be driving.
    virtual bool await_news(Sleeper who, double timeout, bool spin) = 0;

    // For the background thread, which need not be driving. It sleeps until that is woken.
    virtual void rest(double timeout) = 0;

    // Any thread may call these two.
    virtual void wake(Sleeper who) = 0;
    virtual Ranks gone() const = 0;  // the ranks that it can see have left, with a word or without

    virtual void leave() = 0;
};

}  // namespace hvdbind
