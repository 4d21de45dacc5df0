// Control across hosts, as a rank has it: one link to a relay. A thread that waits reads the socket
// itself, as a listener would cost a second wake-up. control.h says which thread may call.
#pragma once

#include <atomic>

#include "base/descriptor.h"
#include "control/control.h"
#include "control/link.h"

namespace hvdbind {

class TreeControl final : public Control {
  public:
    // The caller closes `fd`, once the engine has left the job.
    TreeControl(int fd, std::string relay_host, int rank, int size, double tick_seconds);

    size_t payload_limit(int senders) const override;
    void post(const Request& request) override;
    bool flush() override;
    Obstacle obstacle() const override;
    bool read(Responses& out) override;
    Status tick() override;
    bool await_briefly() override { return false; }
    bool await_news(Sleeper who, double timeout, bool spin) override;
    void rest(double timeout) override;
    void wake(Sleeper who) override;
    Ranks gone() const override { return {}; }
    void leave() override;

  private:
    struct Alarm {
        Doorbell doorbell;
        std::atomic<bool> has_rung{false};
    };

    void take(const Frame& frame, Responses& out);
    bool sleep(Sleeper who, int socket, double timeout);

    Link link_;
    const std::string relay_host_;
    const int rank_;
    const Ranks everyone_;
    const double silent_seconds_;
    FrameWriter out_;
    FrameReader in_;
    std::optional<Fault> failure_;
    Status status_;
    size_t unanswered_ = 0;  // requests
    bool is_lively_ = true;  // since the last tick
    double quiet_since_ = 0;
    std::array<Alarm, 2> alarms_;  // by sleeper
};

}  // namespace hvdbind
