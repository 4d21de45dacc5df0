// hvdbind._native.Board: this process's part of the file that `hvdrun --status` reads.
//
// The engine keeps its history there. A thread of the board's own adds Python's stacks when a
// reader asks for them. The reader writes the time of its question, and then rings: it sends a
// datagram, whose content and sender mean nothing. So only one who can write the file can make work
// for us.
//
// The methods need the GIL. The memory and the thread last as long as the process.
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <future>

#include "python/engine.h"

namespace hvdbind::python {
namespace {

constexpr std::chrono::milliseconds PATIENCE_FOR_THE_GIL{400};
constexpr size_t CHILD_STACK_BYTES = 256 << 10;

// As in hvdbind/status/board.py.
struct BoardPage {
    HistoryPage history;
    std::atomic<double> asked;
    std::atomic<double> answered;  // when the stacks were taken, and 0 while they are written
    uint64_t stack_bytes;
    std::array<char, 192 << 10> stacks;
};

// Runs in a process that shares our memory, and has signal handlers of its own.
int dump_in_child(void* dump_signal) {
    struct sigaction give_up{};
    give_up.sa_handler = [](int) { _exit(1); };
    sigset_t wanted;
    sigemptyset(&wanted);
    for (const int number : {SIGSEGV, SIGBUS, SIGABRT, SIGALRM}) {
        sigaction(number, &give_up, nullptr);
        sigaddset(&wanted, number);
    }
    const int number = *static_cast<int*>(dump_signal);
    sigaddset(&wanted, number);
    pthread_sigmask(SIG_UNBLOCK, &wanted, nullptr);
    alarm(1);
    syscall(SYS_kill, syscall(SYS_getpid), number);
    _exit(0);
}

class StackReporter {
  public:
    StackReporter(BoardPage& page, Arguments arguments)
        : page_(page),
          doorbell_(to_int(arguments[2])),
          dump_(Ref::to(arguments[3]).release()),
          dump_signal_(to_int(arguments[4])),
          dump_file_(to_int(arguments[5])) {}

    void serve() {
        char ignored = 0;
        while (recv(doorbell_, &ignored, 1, 0) >= 0 || errno == EINTR) {
            if (page_.asked <= page_.answered) continue;
            const double time = now();
            std::string stacks;
            try {
                stacks = take_stacks();
            } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the answer is empty
            }
            page_.answered = 0;
            page_.stack_bytes = stacks.copy(page_.stacks.data(), page_.stacks.size());
            page_.answered = time;
        }
    }

  private:
    std::string take_stacks() {
        const auto is_ready_within = [this](std::chrono::milliseconds time) {
            return politely_.wait_for(time) == std::future_status::ready;
        };
        if (Py_IsInitialized() != 0 && (!politely_.valid() || is_ready_within({}))) {
            std::packaged_task<std::string()> task([this] { return dump_with_gil(); });
            politely_ = task.get_future();
            std::thread(std::move(task)).detach();
            if (is_ready_within(PATIENCE_FOR_THE_GIL)) return politely_.get();
        }
        return dump_without_gil();
    }

    std::string dump_with_gil() const {
        return with_gil([this] {
            const OnExit forget_any_error(PyErr_Clear);
            return std::string(to_view(call(dump_)));
        });
    }

    // faulthandler reads the frames without the GIL, and could crash if its holder let go just
    // then. So a child does it. That copies no memory, and signals nobody here, not even when it
    // ends.
    std::string dump_without_gil() {
        if (ftruncate(dump_file_, 0) != 0 || lseek(dump_file_, 0, SEEK_SET) != 0) return {};
        std::string memory(CHILD_STACK_BYTES, 0);
        const int child = clone(dump_in_child, memory.data() + memory.size(),
                                CLONE_VM | CLONE_VFORK, &dump_signal_);
        if (child > 0) waitpid(child, nullptr, __WALL);
        memory.resize(std::max<ssize_t>(0, pread(dump_file_, memory.data(), memory.size(), 0)));
        return memory;
    }

    BoardPage& page_;
    const int doorbell_;
    PyObject* const dump_;
    int dump_signal_;
    const int dump_file_;
    std::future<std::string> politely_;  // of a thread that may still be waiting for the GIL
};

class Board {
  public:
    explicit Board(Arguments arguments) {
        void* memory = mmap(nullptr, sizeof(BoardPage), PROT_READ | PROT_WRITE, MAP_SHARED,
                            to_int(arguments[0]), to_integer(arguments[1]));
        if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
        page_ = static_cast<BoardPage*>(memory);
        sigset_t all;
        sigset_t before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);  // the thread must take no signal
        const OnExit restore([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
        std::thread(&StackReporter::serve, StackReporter(*page_, arguments)).detach();
    }

    Ref follow(Arguments arguments) const {
        Object<EngineOwner>::of(arguments[0]).core().recorder().history().keep_in(page_->history);
        return none();
    }

    Ref count_step(Arguments /*arguments*/) const { return page_->history.steps++, none(); }

  private:
    BoardPage* page_;
};

}  // namespace

void add_board(PyObject* module) {
    add_type<Board>(module, "hvdbind._native.Board",
                    {define<&Board::follow>("follow"), define<&Board::count_step>("count_step")});
}

}  // namespace hvdbind::python
