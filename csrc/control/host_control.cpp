#include "control/host_control.h"

namespace hvdbind {
namespace {

constexpr size_t PAYLOAD_BYTES = 4096;
constexpr size_t MOST_SPARE_MESSAGES = 4;
constexpr double BRIEF_SECONDS = 5e-6;
constexpr View EVERYONE("\0\0", 2);  // an empty set, as `Ranks::put` writes it

}  // namespace

HostControl::HostControl(std::shared_ptr<Arena> arena)
    : arena_(std::move(arena)), log_(*arena_), matcher_(arena_->size(), Matcher::Sight::own_sets) {}

size_t HostControl::payload_limit(int /*senders*/) const { return PAYLOAD_BYTES; }

void HostControl::post(const Request& request) {
    if (request.event == Event::waiting) {
        waiting_ = Waiting::take(request.text);
        declare_waiting(false);
    } else {
        queue(request, request.key.empty() ? EVERYONE : Key(request.key).members);
    }
}

void HostControl::queue(const Request& request, View members) {
    const Message* last = first_unsent_ < end_unsent_ ? &messages_[end_unsent_ - 1] : nullptr;
    if (last == nullptr || View(last->members) != members ||
        last->body.size() > Log::MOST_BODY_BYTES / 2) {
        if (end_unsent_ == messages_.size()) messages_.emplace_back();
        Message& added = messages_[end_unsent_++];
        Reader in(members);
        added.audience.take(in);
        added.members.assign(members);
        added.body.clear();
        added.events = added.sent = 0;
    }
    Message& message = messages_[end_unsent_ - 1];
    request.put(message.body);
    message.events++;
    unread_events_++;
}

// The other matchers may not see the op's set, so ours stamps the note. That is sound only once it
// has read all of our own requests.
void HostControl::declare_waiting(bool only_if_blocked) {
    Waiting note = waiting_;
    note.last_request = last_request_;
    if (unread_events_ != 0 || !matcher_.stamp(arena_->rank(), note)) {
        if (only_if_blocked) return;
        note.key.clear();
    }
    const Bytes text = note.bytes();
    Request request;
    request.event = Event::waiting;
    request.text = text;
    queue(request, EVERYONE);
}

bool HostControl::flush() {
    while (first_unsent_ < end_unsent_) {
        Message& message = messages_[first_unsent_];
        const View part = View(message.body).substr(message.sent, Log::MOST_BODY_BYTES);
        const bool is_last = message.sent + part.size() == message.body.size();
        obstacle_ = log_.append(message.audience, part, message.events, is_last);
        if (obstacle_ != NOBODY) return false;
        message.sent += part.size();
        if (is_last) first_unsent_++;
    }
    first_unsent_ = end_unsent_ = 0;
    if (messages_.size() > MOST_SPARE_MESSAGES) messages_.resize(MOST_SPARE_MESSAGES);
    return true;
}

bool HostControl::read(Responses& out) {
    bool any = false;
    Log::Record record;
    for (const uint64_t end = log_.tail(); log_.take(record, end); any = true) {
        if (record.is_last && (fragments_.empty() || fragments_.count(record.sender) == 0)) {
            feed(record, out);
            continue;
        }
        Bytes& whole = fragments_[record.sender];
        whole.append(record.body);
        if (!record.is_last) continue;
        record.body = whole;
        feed(record, out);
        fragments_.erase(record.sender);
    }
    return any;
}

void HostControl::feed(const Log::Record& record, Responses& out) {
    const Ranks sender = Ranks::only(record.sender);
    uint64_t number = record.number;
    for (Reader in(record.body); !in.at_end(); number++) {
        const Request request = Request::take(in);
        if (record.sender == arena_->rank()) {
            unread_events_--;
            if (request.event == Event::request) last_request_ = number;
        }
        matcher_.feed(sender, request, number, out);
    }
    matcher_.end_batch();
}

Status HostControl::tick() {
    if (!waiting_.key.empty() && matcher_.needs_new_stamp(arena_->rank())) declare_waiting(true);
    return matcher_.status();
}

bool HostControl::await_briefly() {
    return !arena_->spinning().is_crowded &&
           arena_->spin_until([this] { return log_.has_news(); }, BRIEF_SECONDS);
}

bool HostControl::await_news(Sleeper who, double timeout, bool spin) {
    Slot& slot = arena_->own_slot();
    std::atomic<bool>& is_woken =
        who == Sleeper::waiter ? waiter_is_woken_ : slot.background_is_woken;
    const auto has_news = [&] { return log_.has_news() || is_woken; };
    const bool came = (spin && arena_->spin_until(has_news, arena_->spinning().seconds)) ||
                      slot.news.await(has_news, timeout);
    if (is_woken) is_woken = false;
    return came;
}

void HostControl::rest(double timeout) {
    Slot& slot = arena_->own_slot();
    if (slot.attention.await([&] { return slot.background_is_woken.load(); }, timeout))
        slot.background_is_woken = false;
}

void HostControl::wake(Sleeper who) {
    if (who == Sleeper::background) return arena_->wake_background(arena_->rank());
    waiter_is_woken_ = true;
    arena_->own_slot().news.ring();
}

Ranks HostControl::gone() const {
    Ranks ranks;
    for (int rank = 0; rank < arena_->size(); rank++)
        if (arena_->is_gone(rank)) ranks.add(rank);
    return ranks;
}

}  // namespace hvdbind
