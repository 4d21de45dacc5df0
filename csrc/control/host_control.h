// Control on one host. The ranks read the same log in shared memory, and each runs its own matcher,
// so all reach the same responses without announcing them. control.h says which thread may call.
#pragma once

#include "control/control.h"
#include "control/log.h"
#include "control/matcher.h"

namespace hvdbind {

class HostControl final : public Control {
  public:
    explicit HostControl(std::shared_ptr<Arena> arena);

    size_t payload_limit(int senders) const override;
    void post(const Request& request) override;
    bool flush() override;
    Obstacle obstacle() const override { return {obstacle_}; }
    bool read(Responses& out) override;
    Status tick() override;
    bool await_briefly() override;
    bool await_news(Sleeper who, double timeout, bool spin) override;
    void rest(double timeout) override;
    void wake(Sleeper who) override;
    Ranks gone() const override;
    void leave() override { arena_->leave(); }

  private:
    // Events with one audience. The ops that a message makes ready are fused.
    struct Message {
        Bytes members;  // the audience, as a key has it
        Ranks audience;
        Bytes body;
        size_t events = 0;
        size_t sent = 0;  // bytes, since a long one takes several records
    };

    void queue(const Request& request, View members);
    void declare_waiting(bool only_if_blocked);
    void feed(const Log::Record& record, Responses& out);

    std::shared_ptr<Arena> arena_;
    Log log_;
    Matcher matcher_;
    std::vector<Message> messages_;  // those from `first_unsent_` up to `end_unsent_` are queued
    size_t first_unsent_ = 0;
    size_t end_unsent_ = 0;
    int obstacle_ = NOBODY;
    std::map<int, Bytes> fragments_;  // by sender
    size_t unread_events_ = 0;        // of our own
    uint64_t last_request_ = 0;       // the number of our own latest
    Waiting waiting_;
    std::atomic<bool> waiter_is_woken_{false};
};

}  // namespace hvdbind
