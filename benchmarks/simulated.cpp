// Prints the number of ops in a step, and the seconds that the busiest relay works, for each step.
#include <cstdio>

#include "simulation.h"

namespace hvdbind::tests {
namespace {

constexpr int HOSTS = 512;
constexpr int RANKS_EACH = 8;
constexpr int STEPS = 3;

// Each op is a message of its own, as when buckets start during a backward pass.
double busiest_seconds(Simulation& job, size_t ops) {
    for (size_t number = 0; number < ops; number++) {
        Bytes key;
        Key::put_prefix(key, {}, Kind::allreduce);
        key.append("gradients." + std::to_string(number));
        std::vector<Request> message(1);
        message[0].kind = Kind::allreduce;
        message[0].key = key;
        for (int rank = 0; rank < HOSTS * RANKS_EACH; rank++) job.post(rank, message);
        job.settle();
    }
    for (int rank = 0; rank < HOSTS * RANKS_EACH; rank++)
        if (job.read(rank).responses.size() != ops) throw std::logic_error("an op has not matched");
    const std::vector<double> seconds = job.take_seconds();
    return *std::max_element(seconds.begin(), seconds.end());
}

}  // namespace
}  // namespace hvdbind::tests

int main() {
    using namespace hvdbind::tests;
    Simulation job(hosts_of(HOSTS, RANKS_EACH));
    for (const size_t ops : {25, 161})
        for (int step = 0; step < STEPS; step++)
            std::printf("%zu %.9f\n", ops, busiest_seconds(job, ops));
}
