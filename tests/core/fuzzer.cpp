// libFuzzer's way into hostile.h. test_hostile.cpp is the one that needs no libFuzzer.
#include <fstream>

#include "hostile_seeds.h"

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
    const char* folder = std::getenv("SEEDS_GO_TO");
    if (folder == nullptr) return 0;
    int number = 0;
    for (const std::string& seed : hvdbind::tests::hostile::seed_inputs())
        std::ofstream(folder + ("/seed" + std::to_string(number++)), std::ios::binary) << seed;
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    hvdbind::tests::hostile::feed({reinterpret_cast<const char*>(data), size});
    return 0;
}
