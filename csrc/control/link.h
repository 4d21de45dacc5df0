// Frames between a rank and its relay, or between two relays. No class here is thread-safe.
#pragma once

#include <optional>

#include "control/records.h"

namespace hvdbind {

enum class FrameType : uint8_t {
    requests,   // up: each is the ranks that send it, or none for all below, and then a Request
    heartbeat,  // up: a Status that has only the silent relays
    responses,  // down: whole batches of them
    status,     // down
    failure,    // down: a Fault, from a relay that has lost its parent
    last = failure
};

struct Frame {
    FrameType type;
    View body;
};

class FrameWriter {
  public:
    // Where to append to a frame of that type. It stays open until `seal`, or until another begins.
    Bytes& open(FrameType type);
    void seal();

    View unsent() const { return View(bytes_).substr(sent_, open_at_ - sent_); }
    void mark_sent(size_t bytes);

  private:
    Bytes bytes_;
    size_t sent_ = 0;
    size_t open_at_ = 0;  // the end of the sealed frames
    FrameType open_type_ = FrameType::requests;
};

class FrameReader {
  public:
    // Append what arrives to this. It ends the life of the frames that were taken.
    Bytes& arrivals();
    std::optional<Frame> take();

  private:
    Bytes bytes_;
    size_t taken_ = 0;
};

// A socket that never blocks. It does not own the descriptor.
class Link {
  public:
    explicit Link(int fd) : fd_(fd) {}

    int fd() const { return fd_; }

    // Sends what it can. `receive` tells of an error, after the peer's last words.
    void send(FrameWriter& out);

    // Returns false once the connection has ended.
    bool receive(FrameReader& in);

    // Why it has, if the other end is the relay on `host`.
    Fault loss(const std::string& host) const;

  private:
    int fd_;
    int error_ = 0;
};

}  // namespace hvdbind
