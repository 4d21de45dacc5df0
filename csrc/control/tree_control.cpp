#include "control/tree_control.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/waiting.h"
#include "control/tree.h"

namespace hvdbind {

TreeControl::TreeControl(int fd, std::string relay_host, int rank, int size, double tick_seconds)
    : link_(fd),
      relay_host_(std::move(relay_host)),
      rank_(rank),
      everyone_(Ranks::below(size)),
      silent_seconds_(SILENT_TICKS * tick_seconds) {}

size_t TreeControl::payload_limit(int senders) const { return TREE_PAYLOAD_BYTES / senders; }

void TreeControl::post(const Request& request) {
    if (request.event == Event::request && unanswered_++ == 0) is_lively_ = true;
    Bytes& out = out_.open(FrameType::requests);
    Ranks().put(out);
    request.put(out);
}

bool TreeControl::flush() {
    link_.send(out_);
    return out_.unsent().empty();
}

Obstacle TreeControl::obstacle() const {
    return out_.unsent().empty() ? Obstacle{} : Obstacle{NOBODY, relay_host_};
}

// What came before a failure is still acted on.
bool TreeControl::read(Responses& out) {
    const size_t before = out.size();
    if (!failure_ && !link_.receive(in_)) failure_ = link_.loss(relay_host_);
    while (const std::optional<Frame> frame = in_.take()) take(*frame, out);
    if (failure_ && out.size() == 0) throw DroppedOut(*failure_);
    return out.size() != before;
}

void TreeControl::take(const Frame& frame, Responses& out) {
    is_lively_ = true;
    Reader in(frame.body);
    if (frame.type == FrameType::status) {
        status_ = Status::take(in);
    } else if (frame.type == FrameType::failure) {
        failure_ = Fault::take(frame.body);
    } else {
        require(frame.type == FrameType::responses, "a frame goes the wrong way");
        status_.silent.clear();
        while (!in.at_end()) {
            Response& response = out.add();
            response.take(in);
            require(response.concerns(rank_) && response.present.is_within(everyone_),
                    "a response is for other ranks");
            if (response.is_for_an_op() && unanswered_ != 0) unanswered_--;
            status_.forget(response);
        }
    }
}

Status TreeControl::tick() {
    const double time = running_seconds();
    if (std::exchange(is_lively_, false) || unanswered_ == 0) quiet_since_ = time;
    Status status = status_;
    if (time - quiet_since_ > silent_seconds_) status.silent = {{relay_host_, everyone_}};
    return status;
}

bool TreeControl::await_news(Sleeper who, double timeout, bool /*spin*/) {
    return sleep(who, link_.fd(), timeout);
}

void TreeControl::rest(double timeout) { sleep(Sleeper::background, -1, timeout); }

bool TreeControl::sleep(Sleeper who, int socket, double timeout) {
    Alarm& alarm = alarms_[static_cast<size_t>(who)];
    std::array<pollfd, 2> sources{{{alarm.doorbell.fd(), POLLIN, 0}, {socket, POLLIN, 0}}};
    const timespec limit{0, static_cast<long>(std::clamp(timeout, 0.0, 0.9) * 1e9)};
    if (ppoll(sources.data(), sources.size(), &limit, nullptr) <= 0) return false;
    if (sources[0].revents != 0) {
        alarm.doorbell.silence();
        alarm.has_rung = false;
    }
    return true;
}

void TreeControl::wake(Sleeper who) {
    Alarm& alarm = alarms_[static_cast<size_t>(who)];
    if (!alarm.has_rung.exchange(true)) alarm.doorbell.ring();
}

void TreeControl::leave() { shutdown(link_.fd(), SHUT_RDWR); }

}  // namespace hvdbind
