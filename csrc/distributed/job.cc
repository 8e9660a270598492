#include "distributed/job.h"

#include <climits>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/settings.h"

namespace torch_tpu::distributed {
namespace {

// This timeout is PyTorch's default for a process group.
constexpr std::chrono::minutes kTimeout(30);

int Required(const char* name, int least, int greatest = INT_MAX) {
  std::optional<int> number = ReadNumber(name, least, greatest);
  TORCH_CHECK_VALUE(number, "WORLD_SIZE is set, so ", name, " must be too, as it is by torchrun");
  return *number;
}

StoreRef ConnectToStore(int rank) {
  TORCH_CHECK_VALUE(!Variable("MASTER_ADDR").empty(),
                    "WORLD_SIZE is set, so MASTER_ADDR must be too, as it is by torchrun");
  c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(Required("MASTER_PORT", 1, UINT16_MAX)),
      .isServer = rank == 0 && Variable("TORCHELASTIC_USE_AGENT_STORE") != "True",
      .waitWorkers = false,
      .timeout = kTimeout,
      .multiTenant = true};
  return c10::make_intrusive<c10d::PrefixStore>(
      "torch_tpu", c10::make_intrusive<c10d::TCPStore>(Variable("MASTER_ADDR"), options));
}

std::string KeyOf(const std::string& topic, int rank) { return c10::str(topic, "/", rank); }

std::optional<Job>& InferredJob() {
  static auto& job = *new std::optional<Job>;
  return job;
}

}  // namespace

std::vector<std::string> GatherThroughStore(const Job& job, const std::string& topic,
                                            const std::string& own) {
  job.store->set(KeyOf(topic, job.rank), own);
  std::vector<std::string> all;
  all.reserve(job.ranks);
  for (int rank = 0; rank < job.ranks; ++rank) {
    all.push_back(job.store->get_to_str(KeyOf(topic, rank)));
  }
  return all;
}

void InferJob(const Hosts& hosts) {
  if (hosts.size() == 1 || !Variable("LOCAL_WORLD_SIZE").empty()) return;
  std::vector<std::string> processes = hosts.Processes();
  bool are_threads = std::set(processes.begin(), processes.end()).size() < processes.size();
  if (are_threads) return;

  Job job{.rank = hosts.rank(),
          .ranks = hosts.size(),
          .store = c10::make_intrusive<c10d::PrefixStore>("job", hosts.store)};
  auto is_local = [](const std::string& process) { return process.starts_with(HostName() + ":"); };
  job.local_rank = std::count_if(processes.begin(), processes.begin() + job.rank, is_local);
  job.local_ranks = std::ranges::count_if(processes, is_local);
  // With this variable, "tpu:0" to "tpu:N" all name the process's one chip, as under torchrun.
  setenv("LOCAL_WORLD_SIZE", std::to_string(job.local_ranks).c_str(), /*replace=*/1);
  InferredJob() = std::move(job);
}

std::optional<Job> FindJob() {
  if (InferredJob()) return InferredJob();
  int ranks = ReadNumber("WORLD_SIZE", 1, INT_MAX).value_or(1);
  if (ranks == 1) return std::nullopt;
  int rank = Required("RANK", 0, ranks - 1);
  int local_ranks = Required("LOCAL_WORLD_SIZE", 1, ranks);
  int local_rank = Required("LOCAL_RANK", 0, local_ranks - 1);
  return Job{rank, ranks, local_rank, local_ranks};
}

void ConnectJob(Job& job) {
  if (!job.store)
    job.store = FreshPrefixStore(ConnectToStore(job.rank), job.rank, job.ranks, kTimeout);
}

}  // namespace torch_tpu::distributed
