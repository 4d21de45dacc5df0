# The core's own tests, which need no Python. Each of these builds, and then runs what it has built.
#
#   make SANITIZE=thread              the tests. ONLY='--test-case=*log*' picks some of them
#   make SANITIZE=address,undefined
#   make fuzz                         libFuzzer, for FUZZ_SECONDS
#   make simulated                    the program of benchmarks/simulated.py
#
# SEEDS=50 runs fifty times as many seeds, and SEED=7 only that one.
#
# Debian's packages: g++ make doctest-dev. The fuzzer also needs clang and libclang-rt-dev.

ROOT := $(abspath ../..)
BUILD ?= $(ROOT)/build/core-tests
SANITIZE ?= address,undefined
FUZZ_SECONDS ?= 600
TEST_SECONDS ?= 600

comma := ,
OUT := $(abspath $(BUILD))/$(notdir $(lastword $(CXX)))-$(subst $(comma),-,$(or $(SANITIZE),plain))
OPTIMISE := -O0 -g1 -D_GLIBCXX_ASSERTIONS
FLAGS := -std=c++17 -pthread -ffp-contract=off -Wall -Wextra -Werror $(OPTIMISE) \
    $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
COMPILE = $(CXX) $(FLAGS) -I$(ROOT)/csrc -I$(CURDIR) -MMD -MP -c -o $@

# An allocation of more than this fails, so that one which a bad record has caused is noticed.
LIMITS := allocator_may_return_null=1:max_allocation_size_mb=64
export ASAN_OPTIONS := $(LIMITS):detect_stack_use_after_return=1
export TSAN_OPTIONS := $(LIMITS):halt_on_error=1
export UBSAN_OPTIONS := print_stacktrace=1

IN_ONE_THREAD := test_hostile.cpp test_matcher.cpp
TESTS := $(filter-out $(if $(findstring thread,$(SANITIZE)),$(IN_ONE_THREAD)),$(wildcard test_*.cpp))

# Most of the compiler's time goes to the standard headers, so each folder forms one unit. The
# private names of its files must therefore differ.
CORE := $(patsubst %,$(OUT)/%.o,base control transport engine)
together = $(COMPILE) $(addprefix -include ,$(1)) -x c++ /dev/null

.PHONY: test fuzz run-fuzzer simulated run-simulated
test: $(OUT)/test
	timeout $(TEST_SECONDS) $< $(ONLY)

fuzz:
	$(MAKE) run-fuzzer CXX=clang++ SANITIZE=fuzzer,address,undefined \
	    OPTIMISE='-O1 -g1 -D_GLIBCXX_ASSERTIONS'

run-fuzzer: $(OUT)/fuzzer
	mkdir -p $(OUT)/corpus
	cd $(OUT) && SEEDS_GO_TO=corpus ./fuzzer corpus -max_total_time=$(FUZZ_SECONDS) -max_len=4096 \
	    -timeout=20 -print_final_stats=1

simulated:
	$(MAKE) run-simulated SANITIZE= OPTIMISE=-O3 BUILD=$(BUILD)/optimised

run-simulated: $(OUT)/simulated
	$<

$(OUT)/test: $(OUT)/tests.o $(OUT)/main.o $(CORE)
$(OUT)/fuzzer: $(OUT)/fuzzer.o $(CORE)
$(OUT)/simulated: $(OUT)/simulated.o $(OUT)/base.o $(OUT)/control.o
$(OUT)/test $(OUT)/fuzzer $(OUT)/simulated:
	$(CXX) $(FLAGS) -o $@ $^

.SECONDEXPANSION:
$(CORE): $(OUT)/%.o: $$(wildcard $(ROOT)/csrc/$$*/*.cpp) Makefile | $(OUT)
	$(call together,$(wildcard $(ROOT)/csrc/$*/*.cpp))

$(OUT)/tests.o: $(TESTS) Makefile | $(OUT)
	$(call together,$(TESTS))

vpath simulated.cpp $(ROOT)/benchmarks
$(OUT)/%.o: %.cpp Makefile | $(OUT)
	$(COMPILE) $<

$(OUT):
	mkdir -p $@

-include $(wildcard $(OUT)/*.d)
