// Errors as text, which cost no allocation and let no exception out.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>

namespace trtbuild {

// Null, or a message that lasts until this thread's next one.
using Error = const char*;

__attribute__((format(printf, 1, 2))) inline Error fail(const char* format, ...) noexcept {
  // In turn, so that a message may quote the one before it.
  static thread_local char messages[2][1024];
  static thread_local int turn = 0;
  char* message = messages[turn ^= 1];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof messages[0], format, arguments);
  va_end(arguments);
  return message;
}

template <class Work>
Error guarded(Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) { return fail("%s", error.what()); } catch (...) {
    return "an unknown exception was thrown";
  }
}

}  // namespace trtbuild
