#include "base/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace hvdbind {
namespace {

constexpr size_t LANE_BYTES = 128 << 10;  // a buffer's share for each rank, in a small job
constexpr size_t LARGEST_BUFFER_BYTES = 1 << 20;
constexpr size_t ALL_BUFFERS_BYTES = 32 << 20;  // at most, so that any job fits Docker's 64 MB
constexpr size_t ALL_SPILLS_BYTES = 512 << 10;

// Larger lanes mean fewer steps, until they no longer stay in a core's cache.
size_t buffer_bytes_for(size_t size) {
    size_t bytes = LARGEST_BUFFER_BYTES;
    while (bytes > LANE_BYTES * size || bytes * BUFFERS * size > ALL_BUFFERS_BYTES) bytes /= 2;
    return bytes;
}

size_t spill_bytes_for(size_t size) {
    size_t bytes = ALL_SPILLS_BYTES;
    while (bytes * size > ALL_SPILLS_BYTES) bytes /= 2;
    return bytes;
}

// A rank is present while it locks its byte of the file. The kernel drops the lock when the
// process ends, however it ends, and a forked child does not inherit it.
class MappedFile final : public Tenancy {
  public:
    MappedFile(int fd, int rank, size_t bytes) : fd_(fd), bytes_(bytes) {
        struct flock lock = presence(rank);
        if (fcntl(fd, F_SETLK, &lock) == 0)
            memory_ =
                mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
        if (memory_ != MAP_FAILED) return;
        const int cause = errno;
        close(fd);
        throw std::system_error(cause, std::generic_category());
    }

    ~MappedFile() override {
        MappedFile::leave();
        munmap(memory_, bytes_);
    }

    char* memory() const override { return static_cast<char*>(memory_); }

    bool is_gone(int rank) const override {
        struct flock lock = presence(rank);
        return fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
    }

    void leave() override {
        if (const int fd = fd_.exchange(-1); fd >= 0) close(fd);
    }

  private:
    static struct flock presence(int rank) {
        struct flock lock{};
        lock.l_type = F_WRLCK;
        lock.l_whence = SEEK_SET;
        lock.l_start = rank;
        lock.l_len = 1;
        return lock;
    }

    std::atomic<int> fd_;
    size_t bytes_;
    void* memory_ = MAP_FAILED;
};

}  // namespace

std::unique_ptr<Tenancy> map_file(int fd, int rank, int size) {
    return std::make_unique<MappedFile>(fd, rank, Arena::bytes_for(size));
}

// The log comes first, then each rank's slot, spill and buffers. The gaps between the buffers keep
// equal offsets in them out of one set of the cache.
size_t Arena::bytes_for(int size) {
    const auto ranks = static_cast<size_t>(size);
    const size_t buffers = BUFFERS * (buffer_bytes_for(ranks) + APART);
    return sizeof(SharedLog) + ranks * (sizeof(Slot) + spill_bytes_for(ranks) + buffers);
}

Arena::Arena(std::unique_ptr<Tenancy> tenancy, int rank, int size, Spinning spinning)
    : tenancy_(std::move(tenancy)),
      rank_(rank),
      size_(size),
      spinning_(spinning),
      spill_bytes_(spill_bytes_for(size)),
      buffer_bytes_(buffer_bytes_for(size)),
      log_(reinterpret_cast<SharedLog*>(tenancy_->memory())),
      slots_(reinterpret_cast<Slot*>(log_ + 1)),
      spills_(reinterpret_cast<Word*>(slots_ + size)),
      buffers_(reinterpret_cast<char*>(spill(size))) {}

char* Arena::buffer(int rank, size_t index) const {
    return buffers_ + (static_cast<size_t>(rank) * BUFFERS + index) * (buffer_bytes_ + APART);
}

void Arena::wake_background(int rank) const {
    Slot& other = slot(rank);
    if (other.background_is_woken || other.background_is_woken.exchange(true)) return;
    other.attention.ring();
    other.news.ring();
}

}  // namespace hvdbind
