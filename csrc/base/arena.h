// The memory that the ranks of one host share, and how they wait for each other in it.
// Any thread may use an Arena. It has a fixed size, and a file of zeros is a valid empty one.
#pragma once

#include <sched.h>

#include <array>
#include <atomic>
#include <memory>

#include "base/bytes.h"
#include "base/waiting.h"

namespace hvdbind {

constexpr int MOST_RANKS_ON_A_HOST = 512;
constexpr size_t CACHE_LINE = 64;
constexpr size_t APART = 2 * CACHE_LINE;  // since CPUs fetch lines in pairs
constexpr size_t LOG_BYTES = 512 << 10;
constexpr size_t BUFFERS = 2;  // of each rank

using Word = std::atomic<uint64_t>;

// The number of a step of a transfer, in two parts. transport/steps.cpp explains them.
struct StepNumber {
    Word event;
    Word step;
};

// What one rank shows the others.
struct Slot {
    alignas(APART) Bell news;  // rung for a record in the log, or for a step of a transfer
    Bell attention;            // rung for the background thread alone
    std::atomic<bool> background_is_woken;
    std::atomic<int> cpu;        // where it last began a step
    alignas(APART) Word cursor;  // how much of the log it is done with
    Word spill_head;
    Word spill_tail;
    alignas(APART) StepNumber released;  // the last step whose buffers it is done with
    struct alignas(APART) Published : StepNumber {};
    std::array<Published, BUFFERS> buffers;  // the step that each one's data belongs to
};

struct SharedLog {
    alignas(APART) std::atomic<int> writer;  // 1 + the rank that is appending, or 0
    Word last_number;
    alignas(APART) Word tail;
    alignas(APART) std::array<Word, LOG_BYTES / sizeof(Word)> words;
};

// A rank's hold on the memory, which the others can see for as long as it is there.
class Tenancy {
  public:
    virtual ~Tenancy() = default;
    virtual char* memory() const = 0;
    virtual bool is_gone(int rank) const = 0;
    virtual void leave() = 0;
};

// Maps a file of `Arena::bytes_for(size)` bytes, and takes over `fd`. Throws std::system_error.
std::unique_ptr<Tenancy> map_file(int fd, int rank, int size);

// How a rank waits before it sleeps.
struct Spinning {
    bool is_crowded = false;  // ranks outnumber cores, so spinning would starve the awaited peer
    double seconds = 0;
};

class Arena {
  public:
    static size_t bytes_for(int size);

    Arena(std::unique_ptr<Tenancy> tenancy, int rank, int size, Spinning spinning);

    int rank() const { return rank_; }
    int size() const { return size_; }
    const Spinning& spinning() const { return spinning_; }

    bool is_gone(int rank) const { return rank != rank_ && tenancy_->is_gone(rank); }
    void leave() { tenancy_->leave(); }

    SharedLog& log() const { return *log_; }
    Slot& slot(int rank) const { return slots_[rank]; }
    Slot& own_slot() const { return slots_[rank_]; }

    size_t spill_words() const { return spill_bytes_ / sizeof(Word); }
    Word* spill(int rank) const { return spills_ + static_cast<size_t>(rank) * spill_words(); }

    size_t buffer_bytes() const { return buffer_bytes_; }
    char* buffer(int rank, size_t index) const;

    void wake_background(int rank) const;

    // Yielding is only for a crowded host. Elsewhere it would hand the core to this rank's own
    // backward pass for a whole time slice, while the peer waits in the middle of a transfer.
    template <class Condition>
    bool spin_until(Condition holds, double seconds) const {
        for (double end = 0;;) {
            for (int turn = spinning_.is_crowded ? 1 : 32; turn > 0; turn--) {
                if (holds()) return true;
                cpu_relax();
            }
            const double time = now();
            if (end == 0) end = time + seconds;
            if (time >= end) return false;
            if (spinning_.is_crowded) sched_yield();
        }
    }

  private:
    std::unique_ptr<Tenancy> tenancy_;
    int rank_;
    int size_;
    Spinning spinning_;
    size_t spill_bytes_;
    size_t buffer_bytes_;
    SharedLog* log_;
    Slot* slots_;
    Word* spills_;
    char* buffers_;
};

}  // namespace hvdbind
