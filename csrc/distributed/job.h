#pragma once

#include "distributed/hosts.h"
#include "distributed/store.h"

namespace torch_tpu::distributed {

// This process's place among the processes that work together.
struct Job {
  int rank;
  int ranks;
  // The same two figures among the processes of this host.
  int local_rank;
  int local_ranks;
  // Null until the job is connected. Only this run of the job uses the store.
  StoreRef store;
};

// A launcher such as torchrun describes the job in environment variables, but `mp.spawn` does not.
// So every rank calls this when it joins a process group, and the first group then defines the job.
void InferJob(const Hosts& hosts);

// Returns null if this process is alone.
std::optional<Job> FindJob();
// Gives the job its store, which waits for all ranks.
void ConnectJob(Job& job);
// Returns each rank's text, given this rank's own.
std::vector<std::string> GatherThroughStore(const Job& job, const std::string& topic,
                                            const std::string& own);

}  // namespace torch_tpu::distributed
