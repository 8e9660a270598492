#include "distributed/launch.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <bit>
#include <climits>
#include <sstream>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/settings.h"
#include "base/type.h"
#include "distributed/store.h"

namespace torch_tpu::distributed {
namespace {

// This timeout is PyTorch's default for a process group.
constexpr std::chrono::minutes kTimeout(30);

int Required(const char* name, int least, int greatest = INT_MAX) {
  std::optional<int> number = ReadNumber(name, least, greatest);
  TORCH_CHECK_VALUE(number, "WORLD_SIZE is set, so ", name, " must be too, as it is by torchrun");
  return *number;
}

void SetDefault(const char* name, const std::string& value) {
  if (Variable(name).empty()) setenv(name, value.c_str(), /*replace=*/1);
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

// Returns the IP address of the network interface that leads to MASTER_ADDR. Connecting a datagram
// socket picks the route, but sends nothing.
std::string OwnAddress() {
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

// Returns the number of chips along x, y and z. Unless TPU_TOPOLOGY gives the shape, the slice is
// taken to be as close as possible to a square, or for some kinds of chip to a cube.
Dims SliceShape(int chips) {
  Dims shape;
  std::istringstream given(Variable("TPU_TOPOLOGY"));
  for (int extent = 0; given >> extent; given.ignore()) shape.push_back(extent);
  shape.resize(3, 1);
  if (Product(shape) == chips) return shape;

  TORCH_CHECK_VALUE(std::has_single_bit<unsigned>(chips), "cannot tell the shape of a slice of ",
                    chips, " chips. Set TPU_TOPOLOGY, such as to 4x4x12");
  const std::string& kind = installation().tpu_kind;
  bool is_flat = chips <= 4 || kind == "v5e" || kind == "v6e";
  shape.assign(is_flat ? 2 : 3, 1);
  while (Product(shape) < chips) *std::min_element(shape.rbegin(), shape.rend()) *= 2;
  shape.resize(3, 1);
  return shape;
}

void SetBounds(int ranks) {
  // A tpu7x chip is two devices, which add a fourth dimension to the bounds.
  bool has_halves = installation().tpu_kind == "tpu7x";
  if (Variable("TPU_PROCESS_BOUNDS").empty()) {
    std::string slice = c10::Join(",", SliceShape(has_halves ? ranks / 2 : ranks));
    SetDefault("TPU_PROCESS_BOUNDS", has_halves ? slice + ",2" : slice);
  }
  SetDefault("TPU_CHIPS_PER_PROCESS_BOUNDS", has_halves ? "1,1,1,1" : "1,1,1");
  SetDefault("TPU_HOST_BOUNDS", Variable("TPU_PROCESS_BOUNDS"));
  SetDefault("TPU_CHIPS_PER_HOST_BOUNDS", Variable("TPU_CHIPS_PER_PROCESS_BOUNDS"));
}

void ExchangeAddresses(c10d::Store& store, int rank, int ranks, int local_rank) {
  // Count from libtpu's usual port. If the system picked a free port, another process might take it
  // before libtpu binds it.
  constexpr int kFirstPort = 8476;
  SetDefault("TPU_PROCESS_PORT", std::to_string(kFirstPort + local_rank));
  store.set(c10::str("address/", rank), OwnAddress() + ":" + Variable("TPU_PROCESS_PORT"));
  std::vector<std::string> addresses;
  addresses.reserve(ranks);
  for (int other = 0; other < ranks; ++other)
    addresses.push_back(store.get_to_str(c10::str("address/", other)));
  SetDefault("TPU_PROCESS_ADDRESSES", c10::Join(",", addresses));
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
  int ranks = ReadNumber("WORLD_SIZE", 1, INT_MAX).value_or(1);
  if (ranks == 1) return nullptr;
  int rank = Required("RANK", 0, ranks - 1);
  int local_ranks = Required("LOCAL_WORLD_SIZE", 1, ranks);
  int local_rank = Required("LOCAL_RANK", 0, local_ranks - 1);
  bool fits =
      local_ranks == ranks ? local_ranks <= found.tpu_devices : local_ranks == found.tpu_devices;
  TORCH_CHECK_VALUE(fits || !Variable("TPU_PROCESS_BOUNDS").empty(), "this host has ",
                    found.tpu_devices, " TPU devices but ", local_ranks,
                    " processes. Use torchrun --nproc-per-node ", found.tpu_devices);

  SetBounds(ranks);
  SetDefault("CLOUD_TPU_TASK_ID", std::to_string(rank));
  // libtpu has two variables for the visible chips, so set both.
  std::string chip = Variable("TPU_VISIBLE_CHIPS").empty() ? Variable("TPU_VISIBLE_DEVICES")
                                                           : Variable("TPU_VISIBLE_CHIPS");
  for (const char* name : {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"}) {
    SetDefault(name, chip.empty() ? std::to_string(local_rank) : chip);
  }
  SetDefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1");
  StoreRef store = FreshPrefixStore(ConnectToStore(rank), rank, ranks, kTimeout);
  ExchangeAddresses(*store, rank, ranks, local_rank);
  return ForPlugin(store);
}

}  // namespace torch_tpu::distributed
