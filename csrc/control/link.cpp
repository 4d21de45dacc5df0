#include "control/link.h"

#include <sys/socket.h>

#include <cerrno>

namespace hvdbind {
namespace {

using Length = uint32_t;  // of a frame's type and body

constexpr size_t MOST_FRAME_BYTES = 1 << 30;
constexpr size_t READ_BYTES = 256 << 10;

bool would_block(int error) { return error == EAGAIN || error == EINTR; }

}  // namespace

Bytes& FrameWriter::open(FrameType type) {
    if (type != open_type_) seal();
    if (open_at_ == bytes_.size()) {
        open_type_ = type;
        put_plain(bytes_, Length{0});
        put_choice(bytes_, type);
    }
    return bytes_;
}

void FrameWriter::seal() {
    if (open_at_ == bytes_.size()) return;
    const size_t bytes = bytes_.size() - open_at_ - sizeof(Length);
    if (bytes > MOST_FRAME_BYTES)
        throw std::length_error("over 1 GiB of op names were sent at once");
    const auto length = static_cast<Length>(bytes);
    std::memcpy(bytes_.data() + open_at_, &length, sizeof length);
    open_at_ = bytes_.size();
}

void FrameWriter::mark_sent(size_t bytes) {
    sent_ += bytes;
    if (sent_ < bytes_.size() / 2) return;
    bytes_.drop_front(sent_);
    open_at_ -= std::exchange(sent_, 0);
}

Bytes& FrameReader::arrivals() {
    bytes_.drop_front(std::exchange(taken_, 0));
    return bytes_;
}

std::optional<Frame> FrameReader::take() {
    Reader in(View(bytes_).substr(taken_));
    if (in.rest().size() < sizeof(Length)) return std::nullopt;
    const auto length = in.plain<Length>();
    require(length <= MOST_FRAME_BYTES, "a frame is too long");
    if (in.rest().size() < length) return std::nullopt;
    taken_ += sizeof length + length;
    Reader frame(in.take(length));
    const auto type = frame.choice<FrameType>();
    return Frame{type, frame.rest()};
}

void Link::send(FrameWriter& out) {
    out.seal();
    const View unsent = out.unsent();
    if (unsent.empty()) return;
    const ssize_t sent = ::send(fd_, unsent.data(), unsent.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) return out.mark_sent(sent);
    if (would_block(errno)) return;
    if (error_ == 0) error_ = errno;
    out.mark_sent(unsent.size());
}

bool Link::receive(FrameReader& in) {
    Bytes& bytes = in.arrivals();
    const size_t before = bytes.size();
    const ssize_t received = recv(fd_, bytes.extend(READ_BYTES), READ_BYTES, MSG_DONTWAIT);
    const int error = errno;
    bytes.truncate(before + std::max<ssize_t>(received, 0));
    if (received > 0 || (received < 0 && would_block(error))) return true;
    if (error_ == 0) error_ = received == 0 ? ECONNRESET : error;
    return false;
}

Fault Link::loss(const std::string& host) const {
    const bool was_closed = error_ == ECONNRESET || error_ == EPIPE || error_ == ECONNABORTED;
    return Fault::saying(was_closed ? Cause::relay_ended : Cause::link_dead, host);
}

}  // namespace hvdbind
