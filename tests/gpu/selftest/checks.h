// What the checks of the computing stand-in are written with.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <functional>
#include <string>
#include <vector>

using at::Tensor;
using Tensors = std::vector<Tensor>;

/// Registers a check, which fails by throwing.
struct Check {
  Check(const char* name, void (*body)());
};

#define CHECK_THAT(name)                    \
  static void name();                       \
  static Check name##_check(#name, name);   \
  static void name()

#define EXPECT(...) TORCH_CHECK((__VA_ARGS__), "Expected " #__VA_ARGS__)

#define EXPECT_REFUSED(words, ...) expect_refused(words, #__VA_ARGS__, [&] { __VA_ARGS__; })

void expect_refused(const std::string& words, const char* code, const std::function<void()>& body);

bool is_close(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5);
bool is_all_nan(const Tensor& tensor);

/// Random numbers on the first GPU.
Tensor on_gpu(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat);
Tensor integers(const std::vector<int>& values, at::ScalarType dtype = at::kInt);

/// The gradients at the inputs, through autograd.
Tensors gradients(const Tensor& output, const Tensors& inputs, const Tensor& at_output);

/// Sets an environment variable for a scope.
class Setting {
 public:
  Setting(const char* name, const char* value) : name(name) { setenv(name, value, 1); }
  ~Setting() { unsetenv(name); }

 private:
  const char* name;
};
