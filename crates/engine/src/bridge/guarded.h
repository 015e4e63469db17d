#pragma once

#include <c10/util/Exception.h>

#include <string>

// Runs `body`, and returns null or the message of its exception. The message lives until this thread's next failure.
template <typename Body>
const char* guarded(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}
