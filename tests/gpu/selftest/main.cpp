// Runs every check of the computing stand-in, and succeeds only if all hold.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include <iostream>

#include "checks.h"

static auto& all_checks() {
  static std::vector<std::pair<const char*, void (*)()>> checks;
  return checks;
}

Check::Check(const char* name, void (*body)()) { all_checks().emplace_back(name, body); }

void expect_refused(const std::string& words, const char* code, const std::function<void()>& body) {
  try {
    body();
  } catch (const c10::Error& error) {
    TORCH_CHECK(error.msg().find(words) != std::string::npos, code, " was refused for another reason: ", error.msg());
    return;
  }
  TORCH_CHECK(false, code, " was accepted.");
}

bool is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  return actual.sizes() == expected.sizes() &&
         actual.cpu().to(at::kFloat).allclose(expected.cpu().to(at::kFloat), tolerance, tolerance);
}

bool is_all_nan(const Tensor& tensor) { return tensor.numel() > 0 && tensor.cpu().isnan().all().item<bool>(); }

Tensor on_gpu(at::IntArrayRef sizes, at::ScalarType dtype) { return at::randn(sizes).to(dtype).cuda(); }

Tensor integers(const std::vector<int>& values, at::ScalarType dtype) { return at::tensor(values).to(dtype).cuda(); }

Tensors gradients(const Tensor& output, const Tensors& inputs, const Tensor& at_output) {
  return torch::autograd::grad({output}, inputs, {at_output});
}

int main() {
  for (const char* name : {"STAND_IN_MB", "STAND_IN_TAKEN_MB", "STAND_IN_CAPABILITY", "STAND_IN_FAULT"}) unsetenv(name);
  at::set_num_threads(1);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  int failures = 0;
  for (const auto& [name, body] : all_checks()) {
    at::globalContext().defaultGenerator(at::kCPU).unsafeGetGeneratorImpl()->set_current_seed(1);
    at::globalContext().setDeterministicAlgorithms(true, false);
    try {
      body();
      std::cout << "ok     " << name << std::endl;
    } catch (const c10::Error& error) {
      std::cout << "FAILED " << name << ": " << error.msg() << std::endl;
      ++failures;
    }
  }
  return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
