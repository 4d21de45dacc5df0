#include "base/waiting.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <ctime>

namespace hvdbind {
namespace {

constexpr int64_t LONGEST_GAP_NANOSECONDS = 250'000'000;

int64_t nanoseconds() {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

double now() { return 1e-9 * static_cast<double>(nanoseconds()); }

// It takes no lock, since a forked child may call it.
double running_seconds() {
    static std::atomic<int64_t> last_read{0};
    static std::atomic<int64_t> total{0};
    const int64_t time = nanoseconds();
    int64_t last = last_read;
    while (last < time && !last_read.compare_exchange_weak(last, time)) cpu_relax();
    const int64_t gap = std::clamp<int64_t>(time - last, 0, LONGEST_GAP_NANOSECONDS);
    return 1e-9 * static_cast<double>(total += gap);
}

bool Bell::sleep(uint32_t rings, double timeout) {
    timespec limit{};
    limit.tv_sec = static_cast<time_t>(timeout);
    limit.tv_nsec = static_cast<long>((timeout - static_cast<double>(limit.tv_sec)) * 1e9);
    return syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &limit, nullptr, 0) == 0 ||
           errno != EINTR;
}

void Bell::wake_all() {
    rings_++;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace hvdbind
