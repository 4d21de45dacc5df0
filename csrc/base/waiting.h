// Clocks, and the one way in which threads and processes sleep. Any thread may use all of it.
#pragma once

#include <atomic>
#include <cstdint>

namespace hvdbind {

// Seconds on the monotonic clock.
double now();

// Like `now`, but it leaves out the time for which this process was stopped. It takes any long gap
// between two calls for such a time, so whoever relies on it reads it several times a second.
double running_seconds();

inline void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Lets threads sleep until a condition holds. It works in memory that processes share.
//
// No wake-up is lost. A sleeper raises `sleepers_`, reads `rings_` and then tests. A waker makes
// the condition true and then reads `sleepers_`. Either the test sees the condition, or the waker
// sees the sleeper and moves `rings_` after it was read, and the kernel then refuses to sleep.
// This needs the condition's own atomics to be sequentially consistent, as they are by default.
class Bell {
  public:
    // Returns whether the condition holds. A timeout or a signal also ends the wait.
    template <class Condition>
    bool await(Condition holds, double timeout) {
        if (holds()) return true;
        sleepers_++;
        for (const double end = now() + timeout; timeout > 0; timeout = end - now()) {
            const uint32_t rings = rings_;
            if (holds() || !sleep(rings, timeout)) break;
        }
        sleepers_--;
        return holds();
    }

    void ring() {
        if (sleepers_ != 0) wake_all();
    }

  private:
    // Returns false if a signal cut the sleep short.
    bool sleep(uint32_t rings, double timeout);
    void wake_all();

    std::atomic<uint32_t> rings_{0};
    std::atomic<uint32_t> sleepers_{0};
};

}  // namespace hvdbind
