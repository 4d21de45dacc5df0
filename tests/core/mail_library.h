// What Gloo or MPI does between hosts, for ranks that are threads.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "transport/library.h"

namespace hvdbind::tests {

// The parts that are on their way to one rank. Each rank has a lock of its own, since one for all
// would order all threads, and hide their races.
struct Mailbox {
    std::mutex mutex;
    std::condition_variable arrival;
    std::map<int, std::deque<std::string>> by_sender;
    std::atomic<bool> is_closed{false};  // its rank sends no more
};

class MailLibrary final : public Library {
  public:
    MailLibrary(std::vector<Mailbox>& boxes, int rank) : boxes_(boxes), rank_(rank) {}

    bool can_sum() const override { return true; }

    void start(const std::vector<Part>& sends, const std::vector<Part>& receives) override {
        for (const Part& part : sends) {
            Mailbox& box = boxes_[part.peer];
            const std::lock_guard lock(box.mutex);
            box.by_sender[rank_].emplace_back(part.address, part.bytes);
            box.arrival.notify_one();
        }
        awaited_.assign(receives.begin(), receives.end());
        is_summing_ = false;
    }

    void start_sum(char* address, size_t bytes, Dtype dtype) override {
        if (dtype != Dtype::float32) throw std::logic_error("the tests sum only float32");
        std::vector<Part> parts;
        for (int peer = 0; peer < static_cast<int>(boxes_.size()); peer++)
            if (peer != rank_) parts.push_back({peer, address, bytes});
        start(parts, parts);
        is_summing_ = true;
    }

    bool finish() override {
        Mailbox& box = boxes_[rank_];
        std::unique_lock lock(box.mutex);
        for (; !awaited_.empty(); awaited_.pop_front()) {
            const Part& part = awaited_.front();
            std::deque<std::string>& queue = box.by_sender[part.peer];
            const auto limit = std::chrono::system_clock::now() + std::chrono::milliseconds(20);
            if (!box.arrival.wait_until(lock, limit, [&] { return !queue.empty(); })) {
                if (!boxes_[part.peer].is_closed) return false;
                lost_ = part.peer;
                throw RankLost(NOBODY);
            }
            take(part, queue.front());
            queue.pop_front();
        }
        return true;
    }

    void begin(const Group& group, Serial /*serial*/) override { ranks_ = group.ranks; }
    void end() override {}
    void abandon() override { boxes_[rank_].is_closed = true; }
    int blame() override { return NOBODY; }

    // The loss may have been seen in shared memory.
    int recover() override {
        for (const int rank : ranks_)
            if (lost_ == NOBODY && boxes_[rank].is_closed) lost_ = rank;
        abandon();
        return lost_;
    }

  private:
    void take(const Part& part, const std::string& bytes) const {
        if (bytes.size() != part.bytes) throw std::logic_error("two parts do not pair up");
        auto* target = const_cast<char*>(part.address);
        if (!is_summing_) return copy_bytes(target, bytes.data(), bytes.size());
        auto* sums = reinterpret_cast<float*>(target);
        const auto* terms = reinterpret_cast<const float*>(bytes.data());
        for (size_t i = 0; i < part.bytes / sizeof(float); i++) sums[i] += terms[i];
    }

    std::vector<Mailbox>& boxes_;
    const int rank_;
    std::vector<int> ranks_;  // of the transfer under way
    std::deque<Part> awaited_;
    bool is_summing_ = false;
    int lost_ = NOBODY;
};

}  // namespace hvdbind::tests
