#include "base/host_memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <string>

namespace torch_tpu {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number after `name`, in a file that has a name and a number on each line.
int64_t ReadField(const fs::path& path, const std::string& name) {
  std::ifstream file(path);
  for (std::string word; file >> word; file.ignore(kUnlimited, '\n')) {
    if (int64_t number = 0; word == name && file >> number) return number;
  }
  return 0;
}

int64_t ReadKilobytes(const fs::path& path, const std::string& name) {
  return ReadField(path, name) * 1024;
}

// A file that is missing, or says "max", sets no limit.
int64_t ReadLimit(const fs::path& path) {
  int64_t number = 0;
  return std::ifstream(path) >> number ? number : kUnlimited;
}

void Restrict(MemoryInfo& info, int64_t limit, int64_t used) {
  info.total = std::min(info.total, limit);
  info.free = std::clamp<int64_t>(limit - used, 0, info.free);
}

void RestrictToRlimit(MemoryInfo& info, int resource, const std::string& usage) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  Restrict(info, static_cast<int64_t>(limit.rlim_cur), ReadKilobytes("/proc/self/status", usage));
}

// Each group from the root down to the process's own may set a limit. The page cache does not count
// as used, because the kernel gives it up.
void RestrictToCgroups(MemoryInfo& info, fs::path folder, const fs::path& group,
                       const std::string& limit_file, const std::string& usage) {
  for (const fs::path& part : group) {
    folder /= part.relative_path();
    int64_t limit = ReadLimit(folder / limit_file);
    if (limit < info.total) Restrict(info, limit, ReadField(folder / "memory.stat", usage));
  }
}

}  // namespace

MemoryInfo HostMemory() {
  MemoryInfo info{.free = ReadKilobytes("/proc/meminfo", "MemAvailable:"),
                  .total = ReadKilobytes("/proc/meminfo", "MemTotal:")};
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    std::string group = line.substr(line.rfind(':') + 1);
    if (line.starts_with("0::")) {
      RestrictToCgroups(info, "/sys/fs/cgroup", group, "memory.max", "anon");
    } else if (line.find(":memory:") != std::string::npos) {
      RestrictToCgroups(info, "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "total_rss");
    }
  }
  RestrictToRlimit(info, RLIMIT_DATA, "VmData:");
  RestrictToRlimit(info, RLIMIT_AS, "VmSize:");
  return info;
}

}  // namespace torch_tpu
