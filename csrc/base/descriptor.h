// File descriptors that close themselves.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace hvdbind {

class Descriptor {
  public:
    // Takes the result of a system call, and throws std::system_error if that has failed.
    explicit Descriptor(int fd) : fd_(fd) {
        if (fd < 0) throw std::system_error(errno, std::generic_category());
    }
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() { close(fd_); }

    int fd() const { return fd_; }

  private:
    int fd_;
};

// Ends another thread's poll. Any thread may use it.
class Doorbell : public Descriptor {
  public:
    Doorbell() : Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

    void ring() const { eventfd_write(fd(), 1); }
    void silence() const {
        eventfd_t rings = 0;
        eventfd_read(fd(), &rings);
    }
};

}  // namespace hvdbind
