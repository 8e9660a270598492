#include "distributed/launch.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <climits>
#include <fstream>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/settings.h"
#include "distributed/slice.h"

namespace torch_tpu::distributed {
namespace {

void Set(const char* name, const std::string& value) { setenv(name, value.c_str(), /*replace=*/1); }

// Adds a flag for libtpu, unless the user has chosen a value for it.
void AddFlag(const std::string& name, const std::string& text) {
  std::string flags = Variable("LIBTPU_INIT_ARGS");
  if (flags.find(name) == std::string::npos) Set("LIBTPU_INIT_ARGS", flags + " " + text);
}

// With its enhanced barrier, libtpu has every chip of a program agree on each launch. Only the
// members of a subgroup launch that subgroup's program, so they would wait for ever.
void TurnOffLaunchBarrier() {
  const std::string name = "xla_tpu_use_enhanced_launch_barrier";
  // Importing JAX turns the barrier on, which must not pass for the user's choice.
  const std::string added_by_jax = "--" + name + "=true";
  std::string flags = Variable("LIBTPU_INIT_ARGS");
  std::ifstream file("/proc/self/environ");
  std::string at_start(std::istreambuf_iterator<char>(file), {});
  if (Variable("TPU_ML_PLATFORM") == "JAX" && flags.ends_with(added_by_jax) &&
      at_start.find(name) == std::string::npos) {
    Set("LIBTPU_INIT_ARGS", flags.substr(0, flags.size() - added_by_jax.size()));
  }
  AddFlag(name, "--" + name + "=false");
}

// Returns the IP address of the network interface that leads to MASTER_ADDR. Connecting a datagram
// socket picks the route, but sends nothing.
std::string AddressTowardsMaster() {
  addrinfo wanted{.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* master = nullptr;
  int error = getaddrinfo(Variable("MASTER_ADDR").c_str(), Variable("MASTER_PORT").c_str(), &wanted,
                          &master);
  TORCH_CHECK(error == 0, "MASTER_ADDR has no IPv4 address: ", gai_strerror(error));
  int probe = socket(AF_INET, SOCK_DGRAM, 0);
  sockaddr own{};
  socklen_t size = sizeof(own);
  std::array<char, NI_MAXHOST> text{};
  bool is_found =
      connect(probe, master->ai_addr, master->ai_addrlen) == 0 &&
      getsockname(probe, &own, &size) == 0 &&
      getnameinfo(&own, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  close(probe);
  freeaddrinfo(master);
  TORCH_CHECK(is_found, "this host has no route to MASTER_ADDR");
  return text.data();
}

// libtpu listens under the host's name, so a loopback address would not reach it.
std::string OwnHost() {
  if (Variable("MASTER_ADDR").empty()) return HostName();
  std::string address = AddressTowardsMaster();
  return address.starts_with("127.") ? HostName() : address;
}

// A list with one item is this rank's own, as Ray gives it. A longer list is shared by the host.
std::optional<std::string> OwnItemOf(const char* variable, const Job& job) {
  std::vector<std::string> items = ListIn(variable);
  if (items.empty()) return std::nullopt;
  TORCH_CHECK_VALUE(items.size() == 1 || std::ssize(items) >= job.local_ranks, variable, " lists ",
                    items.size(), " chips, but this host has ", job.local_ranks, " processes");
  return items[items.size() == 1 ? 0 : job.local_rank];
}

// libtpu has two variables for the visible chips, so both are set.
void ChooseChip(const Job& job) {
  std::optional<std::string> chip = OwnItemOf("TPU_VISIBLE_CHIPS", job);
  std::optional<std::string> device = OwnItemOf("TPU_VISIBLE_DEVICES", job);
  std::string usual = std::to_string(job.local_rank);
  Set("TPU_VISIBLE_CHIPS", chip.value_or(device.value_or(usual)));
  Set("TPU_VISIBLE_DEVICES", device.value_or(chip.value_or(usual)));
}

void SetBounds(const Job& job) {
  Dims bounds = SliceBounds(job);
  for (const char* name : {"TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"})
    Set(name, c10::Join(",", bounds));
  for (const char* name : {"TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"}) {
    Set(name, c10::Join(",", Dims(bounds.size(), 1)));
  }
}

// Returns the process's place within its own slice. Each slice has consecutive ranks.
Job WithinSlice(const Job& job) {
  int slices = ReadNumber("MEGASCALE_NUM_SLICES", 1, INT_MAX).value_or(1);
  int ranks = job.ranks / slices;
  TORCH_CHECK_VALUE(job.ranks % slices == 0 && ranks >= job.local_ranks, "MEGASCALE_NUM_SLICES is ",
                    slices, ", but the job's hosts do not divide into that many slices");
  int id = job.rank / ranks;
  TORCH_CHECK_VALUE(slices == 1 || ReadNumber("MEGASCALE_SLICE_ID", 0, INT_MAX).value_or(id) == id,
                    "rank ", job.rank, " belongs to slice ", id, ", but MEGASCALE_SLICE_ID is ",
                    Variable("MEGASCALE_SLICE_ID"), ". Number the hosts slice by slice");
  size_t addresses = ListIn("TORCH_TPU_SLICEBUILDER_ADDRESSES").size();
  TORCH_CHECK_VALUE(addresses == 0 || std::cmp_equal(addresses, ranks),
                    "TORCH_TPU_SLICEBUILDER_ADDRESSES has ", addresses,
                    " addresses, but the slice has ", ranks, " ranks");
  return {job.rank % ranks, ranks, job.local_rank, job.local_ranks};
}

// Splits "host:port". The port is empty if there is none.
std::pair<std::string, std::string> HostAndPort(const std::string& address) {
  size_t colon = address.find_last_not_of("0123456789");
  if (colon == std::string::npos || address[colon] != ':') return {address, ""};
  return {address.substr(0, colon), address.substr(colon + 1)};
}

// Returns the addresses of all the job's ranks, of which libtpu gets those in this slice.
std::vector<std::string> ExchangeAddresses(const Job& job, const Job& slice) {
  // Count from libtpu's usual port. If the system picked a free port, another process might take it
  // before libtpu binds it.
  constexpr int kFirstPort = 8476;
  int port = ReadNumber("TPU_PROCESS_PORT", 1, UINT16_MAX).value_or(kFirstPort) + job.local_rank;
  std::vector<std::string> given = ListIn("TORCH_TPU_SLICEBUILDER_ADDRESSES");
  std::string own = given.empty() ? c10::str(OwnHost(), ":", port) : given[slice.rank];
  std::vector<std::string> all = GatherThroughStore(job, "address", own);
  Set("TPU_PROCESS_PORT", HostAndPort(own).second);
  Set("TPU_PROCESS_ADDRESSES",
      c10::Join(",", c10::ArrayRef(all).slice(job.rank - slice.rank, slice.ranks)));
  return all;
}

// MegaScale is the part of libtpu that connects slices. Rank 0 is its coordinator.
void SetUpMegascale(const Job& job, const Job& slice, const std::string& host_of_rank_0) {
  // With one slice, MegaScale would look for the other slices for ever.
  if (slice.ranks == job.ranks) return Set("SKIP_MEGASCALE_PJRT_CLIENT", "true");
  unsetenv("SKIP_MEGASCALE_PJRT_CLIENT");
  Set("MEGASCALE_SLICE_ID", std::to_string(job.rank / slice.ranks));

  // The coordinator's port takes precedence, because Ray gives each rank another MEGASCALE_PORT.
  constexpr int kUsualPort = 8080;
  auto [host, port] = HostAndPort(Variable("MEGASCALE_COORDINATOR_ADDRESS"));
  if (!port.empty()) Set("MEGASCALE_PORT", port);
  int first_port = ReadNumber("MEGASCALE_PORT", 1, UINT16_MAX).value_or(kUsualPort);
  // Given no port for the coordinator, each rank would assume its own.
  Set("MEGASCALE_COORDINATOR_ADDRESS",
      c10::str(host.empty() ? host_of_rank_0 : host, ":", first_port));
  Set("MEGASCALE_PORT", std::to_string(first_port + 2 * job.local_rank));
  Set("MEGASCALE_DEBUG_PORT", std::to_string(first_port + 2 * job.local_rank + 1));
}

void RequireOwnChip(const Job& job) {
  std::string host = Variable("MASTER_ADDR").empty() ? HostName() : AddressTowardsMaster();
  std::string own = c10::str("chip ", Variable("TPU_VISIBLE_DEVICES"), " of ", host);
  TORCH_CHECK_VALUE(
      std::ranges::count(GatherThroughStore(job, "chip", own), own) == 1,
      "several ranks have been given ", own,
      ". Unset TPU_VISIBLE_CHIPS and TPU_VISIBLE_DEVICES, or list a chip for each rank");
}

std::unique_ptr<pjrt::KeyValueStore> ForPlugin(const StoreRef& shared) {
  StoreRef store = c10::make_intrusive<c10d::PrefixStore>("plugin", shared);
  auto put = [store](const std::string& key, const std::string& value) { store->set(key, value); };
  // Poll, because waiting in the store would block the plugin's other threads, and one of them may
  // be the one to put this key.
  auto get = [store](const std::string& key,
                     std::chrono::milliseconds timeout) -> std::optional<std::string> {
    auto deadline = std::chrono::steady_clock::now() + timeout;
    while (!store->check({key})) {
      if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return store->get_to_str(key);
  };
  return std::make_unique<pjrt::KeyValueStore>(put, get);
}

}  // namespace

std::unique_ptr<pjrt::KeyValueStore> PrepareLibtpu() {
  const Installation& found = installation();
  if (found.tpu_devices == 0 || settings().plugin_path == found.cpu_plugin) return nullptr;
  TurnOffLaunchBarrier();
  std::optional<Job> job = FindJob();
  if (!job) return nullptr;

  // Platforms preset these variables for one process per host, so each rank overwrites them.
  Job slice = WithinSlice(*job);
  SetBounds(slice);
  ChooseChip(*job);
  Set("CLOUD_TPU_TASK_ID", std::to_string(slice.rank));
  Set("ALLOW_MULTIPLE_LIBTPU_LOAD", "1");
  // The ranks' handshake with credentials hangs on Google Cloud. Older releases lack this flag.
  const std::string insecure = "slicebuilder_use_insecure_grpc";
  AddFlag(insecure, "--" + insecure + "=true --undefok=" + insecure);

  ConnectJob(*job);
  RequireOwnChip(*job);
  std::vector<std::string> addresses = ExchangeAddresses(*job, slice);
  SetUpMegascale(*job, slice, HostAndPort(addresses[0]).first);
  return ForPlugin(job->store);
}

}  // namespace torch_tpu::distributed
