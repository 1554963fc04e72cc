// The result of anything that can fail. Nothing in csrc/ aborts, exits or traps.
#pragma once

#include <sstream>
#include <string>
#include <utility>

namespace infiniops {

// Success, or an error code with a message.
class [[nodiscard]] Status {
 public:
  // The kinds of error, which become XLA's error codes.
  enum class Code { kOk, kInvalidArgument, kResourceExhausted, kInternal };

  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  Code code_ = Code::kOk;
  std::string message_;
};

template <class... Parts>
std::string Concatenate(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
Status InvalidArgument(const Parts&... parts) {
  return {Status::Code::kInvalidArgument, Concatenate(parts...)};
}

template <class... Parts>
Status Internal(const Parts&... parts) {
  return {Status::Code::kInternal, Concatenate(parts...)};
}

}  // namespace infiniops

#define INFINIOPS_TRY(expression)                                                  \
  do {                                                                             \
    if (::infiniops::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)
