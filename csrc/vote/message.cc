#include "vote/message.h"

#include <iomanip>
#include <sstream>

namespace torch_tpu::vote {

std::string Message::Serialized() const {
  // An error's text may hold a whole program.
  constexpr size_t kLongestText = 2000;
  std::ostringstream out;
  out << static_cast<int>(kind) << ' ' << ballot << ' ' << is_compiled << ' ' << least_ranks << ' '
      << timeout.count() << ' ' << serial << ' ' << calls.size();
  for (const std::string* field : {&text, &failure, &program}) {
    out << ' ' << std::quoted(field->substr(0, kLongestText));
  }
  for (const auto& [group, channel, members, first, count, digest] : calls) {
    out << ' ' << std::quoted(group) << ' ' << std::quoted(channel) << ' ' << first << ' ' << count
        << ' ' << digest << ' ' << members.size();
    for (int64_t member : members) out << ' ' << member;
  }
  return out.str();
}

Message Message::Parse(const std::string& bytes) {
  std::istringstream in(bytes);
  Message message{};
  int kind = 0;
  int64_t timeout = 0;
  size_t size = 0;
  in >> kind >> message.ballot >> message.is_compiled >> message.least_ranks >> timeout >>
      message.serial >> size;
  in >> std::quoted(message.text) >> std::quoted(message.failure) >> std::quoted(message.program);
  message.kind = static_cast<Kind>(kind);
  message.timeout = std::chrono::milliseconds(timeout);
  message.calls.resize(size);
  for (auto& [group, channel, members, first, count, digest] : message.calls) {
    in >> std::quoted(group) >> std::quoted(channel) >> first >> count >> digest >> size;
    members.resize(size);
    for (int64_t& member : members) in >> member;
  }
  TORCH_CHECK(in, "a message between the ranks is damaged");
  return message;
}

}  // namespace torch_tpu::vote
