#include "distributed/store.h"

#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/interpreter.h"

namespace torch_tpu::distributed {
namespace {

std::string NewToken() {
  std::random_device entropy;
  return c10::str(entropy(), "-", entropy(), "-", entropy());
}

// Rank 0 picks the prefix. Each other rank posts a random token, and rank 0 replies under that
// token, so that no rank can read a reply left from an earlier attempt.
StoreRef Lead(const StoreRef& store, int ranks, std::chrono::milliseconds timeout) {
  std::string name = NewToken();
  StoreRef part = c10::make_intrusive<c10d::PrefixStore>(name, store);
  auto deadline = Clock::now() + timeout;
  for (int other = 1; other < ranks; ++other) {
    std::string token_key = c10::str("token/", other);
    // The posted token may be left from an earlier attempt, so keep replying until the rank joins.
    while (!part->check({c10::str("joined/", other)})) {
      TORCH_CHECK_WITH(DistBackendError, Clock::now() < deadline, "rank ", other,
                       " has not joined the others in ", Seconds(timeout), " s");
      if (store->check({token_key})) store->set("part/" + store->get_to_str(token_key), name);
      interpreter().check_interrupt();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  return part;
}

StoreRef Join(const StoreRef& store, int rank, std::chrono::milliseconds timeout) {
  std::string token = NewToken();
  store->set(c10::str("token/", rank), token);
  store->wait({"part/" + token}, timeout);
  StoreRef part = c10::make_intrusive<c10d::PrefixStore>(store->get_to_str("part/" + token), store);
  part->set(c10::str("joined/", rank), std::string());
  return part;
}

}  // namespace

StoreRef FreshPrefixStore(const StoreRef& store, int rank, int ranks,
                          std::chrono::milliseconds timeout) {
  return rank == 0 ? Lead(store, ranks, timeout) : Join(store, rank, timeout);
}

}  // namespace torch_tpu::distributed
