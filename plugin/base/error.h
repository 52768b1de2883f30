// Errors are values throughout the core.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <variant>

#include "jax_xhost/extension.h"

namespace xhost {

struct Error {
  JaxXhost_Code code = JaxXhost_System;
  std::string message;
  int peer = -1;
  uint64_t cause = 0;      // Shared by all errors that stem from one failure.
  bool cancelled = false;  // That failure is a cancellation, here or at the peer.
};

// Empty on success.
using Failure = std::optional<Error>;

inline Error Invalid(std::string message) { return {JaxXhost_InvalidArgument, std::move(message)}; }

inline Error SystemError(const std::string& what, int number = errno) {
  return {JaxXhost_System, what + ": " + std::generic_category().message(number)};
}

template <class T>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::move(value)) {}
  Result(Error error) : state_(std::move(error)) {}

  explicit operator bool() const { return state_.index() == 0; }
  T& operator*() { return *std::get_if<0>(&state_); }
  T* operator->() { return std::get_if<0>(&state_); }
  const Error& error() const { return *std::get_if<1>(&state_); }

 private:
  std::variant<T, Error> state_;
};

}  // namespace xhost

#define XHOST_TRY(expression)                                       \
  do {                                                              \
    if (::xhost::Failure failure_ = (expression)) return *failure_; \
  } while (false)

// Declares `name` as the value of a Result, or returns its error.
#define XHOST_ASSIGN(name, expression)              \
  auto name##_result = (expression);                \
  if (!name##_result) return name##_result.error(); \
  auto& name = *name##_result
