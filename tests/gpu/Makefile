# Stand-ins for a GPU: make -C tests/gpu OUT=/abs/dir
#
#   OUT/computing  A GPU made of the CPU, for LD_LIBRARY_PATH. See computing/stand_in.h and computing/driver.c.
#   OUT/counting   A runtime that counts for the real libtorch_cuda.so, for LD_PRELOAD. See counting/counting.h.
#   OUT/mig        NVML as it answers in a MIG slice, for LD_LIBRARY_PATH beside the counting runtime.
#   OUT/selftest   Checks the computing stand-in. It needs no environment.

ifndef OUT
$(error Name a directory to build in with OUT=/abs/dir)
endif

TOOLS := $(abspath ../../.tools)
LIBTORCH ?= $(TOOLS)/libtorch/torch

COMMON := -Wall -Wextra -Werror -pipe -pthread
SHARED := -shared -fPIC -Wl,-z,defs -Wl,-Bsymbolic -Wl,-soname,
CUDA := -isystem $(TOOLS)/cuda-headers/nvidia/cu13/include
C_FLAGS := $(COMMON) -O1 -Wno-unused-parameter -D_GNU_SOURCE
CXX_FLAGS := $(COMMON) -O0 -std=c++17 -DAT_PER_OPERATOR_HEADERS -isystem $(LIBTORCH)/include $(CUDA)
TORCH := -L$(LIBTORCH)/lib -Wl,-rpath,$(LIBTORCH)/lib -ltorch_cpu -lc10

# Reading libtorch's headers takes most of the time, so a target's C++ files are compiled as one.
AS_ONE = $(addprefix -include ,$(filter %.cpp,$^)) -x c++ /dev/null -x none

.PHONY: all
.DELETE_ON_ERROR:
all: $(addprefix $(OUT)/,computing/libtorch_cuda.so computing/libcuda.so.1 counting/libcuda.so.1 \
                         mig/libnvidia-ml.so.1 selftest)

$(OUT)/computing/libtorch_cuda.so: $(wildcard computing/*.cpp computing/*.h) Makefile $(LIBTORCH)/lib/libc10.so
	@mkdir -p $(@D)
	$(CXX) $(CXX_FLAGS) $(SHARED)$(@F) $(AS_ONE) $(TORCH) -o $@

$(OUT)/computing/libcuda.so.1: computing/driver.c driver_errors.c Makefile
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) $(CUDA) $(SHARED)$(@F) $(filter %.c,$^) -o $@

$(OUT)/counting/libcuda.so.1: $(wildcard counting/*.c counting/*.h) driver_errors.c Makefile
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) $(CUDA) $(SHARED)$(@F) $(filter %.c,$^) -o $@

$(OUT)/mig/libnvidia-ml.so.1: nvml_mig.c Makefile
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) $(SHARED)$(@F) $< -o $@

# The old kind of search path comes before LD_LIBRARY_PATH, which may lead to the real libtorch_cuda.so.
$(OUT)/selftest: $(wildcard selftest/*) Makefile $(LIBTORCH)/lib/libc10.so | $(OUT)/computing/libtorch_cuda.so
	$(CXX) $(CXX_FLAGS) $(AS_ONE) $| -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/computing' $(TORCH) -o $@
