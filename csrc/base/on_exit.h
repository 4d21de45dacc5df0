// Runs a function when a scope ends, however it ends.
#pragma once

#include <utility>

namespace hvdbind {

template <class Action>
class OnExit {
  public:
    explicit OnExit(Action action) : action_(std::move(action)) {}
    OnExit(const OnExit&) = delete;
    OnExit& operator=(const OnExit&) = delete;
    ~OnExit() { action_(); }

  private:
    Action action_;
};

}  // namespace hvdbind
