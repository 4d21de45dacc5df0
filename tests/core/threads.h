// Threads that a test waits for, and a limit on how long it does.
#pragma once

#include <cstdio>
#include <functional>
#include <future>
#include <string>
#include <thread>
#include <vector>

namespace hvdbind::tests {

// They are joined at the end of the scope.
class Threads {
  public:
    ~Threads() {
        for (std::thread& thread : threads_) thread.join();
    }

    void start(std::function<void()> work) { threads_.emplace_back(std::move(work)); }

  private:
    std::vector<std::thread> threads_;
};

inline void sleep_for_microseconds(int count) {
    std::this_thread::sleep_for(std::chrono::microseconds(count));
}

// Ends the process if its scope hangs, since threads cannot be stopped.
class TimeLimit {
  public:
    explicit TimeLimit(const std::string& subject) {
        watcher_.start([subject, end = end_.get_future().share()] {
            if (end.wait_for(std::chrono::seconds(60)) == std::future_status::ready) return;
            std::fprintf(stderr, "%s has not ended in time\n", subject.c_str());
            std::abort();
        });
    }
    ~TimeLimit() { end_.set_value(); }

  private:
    std::promise<void> end_;
    Threads watcher_;
};

}  // namespace hvdbind::tests
