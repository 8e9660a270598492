#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "base/interpreter.h"
#include "vote/message.h"

namespace torch_tpu::vote {

class Delegate;

// One question of a rank to the arbiter. Its methods are thread-safe, and never wait for an answer.
class Ballot {
 public:
  enum class Verdict : uint8_t { kPending, kCompile, kGo, kSplit, kRefused };

  Ballot(const Ballot&) = delete;
  Ballot& operator=(const Ballot&) = delete;
  ~Ballot() { EndTurn(); }

  Verdict verdict();
  // These two are valid once the verdict is final. The reason is that for a split or a refusal.
  const std::string& reason() const { return reason_; }
  int64_t serial() const { return serial_; }

  // Either one answers the verdict `kCompile`.
  void ReportCompiled();
  void Withdraw(const std::string& reason);

  // After the verdict `kGo`, programs may be launched only while it is the ballot's turn.
  bool IsItsTurn();
  void EndTurn();
  // The plugin matches the devices' launches by this id, which is never zero.
  int LaunchId(int64_t index) const;
  // Tells the other ranks that this one will not launch what it has agreed to.
  void Abandon(const std::string& cause);
  // Throws if a launch at that time can no longer be expected to end.
  void CheckLaunch(Clock::time_point launched_at);

 private:
  friend class Delegate;
  Ballot(std::shared_ptr<Delegate> delegate, Message question, bool takes_turn,
         std::function<void()> ring);

  std::shared_ptr<Delegate> delegate_;
  Message question_;
  bool takes_turn_;
  std::function<void()> ring_;
  Clock::time_point asked_at_ = Clock::now();

  // The delegate's lock guards these.
  Verdict verdict_ = Verdict::kPending;
  std::string reason_;
  int64_t serial_ = 0;
};
using BallotRef = std::shared_ptr<Ballot>;

// Speaks to the arbiter for one rank. It is thread-safe.
class Delegate : public std::enable_shared_from_this<Delegate> {
 public:
  // The ranks of a job.
  struct World {
    int64_t rank;
    // The id of each rank's device.
    Dims device_ids;
    // A plugin may wait until all of a program's devices in this process have launched it.
    bool shares_process;
    // A number that differs from job to job.
    uint64_t nonce;
  };

  Delegate(World world, std::function<void()> on_nudge)
      : world_(std::move(world)), on_nudge_(std::move(on_nudge)) {}

  // Call it once, before anything else.
  void Connect(std::function<void(const Message&)> send) { send_ = std::move(send); }
  const World& world() const { return world_; }

  // `ring` is called, on any thread, whenever the verdict or the turn may have changed. Only a
  // ballot that `takes_turn` may launch programs.
  BallotRef Ask(Message question, bool takes_turn, std::function<void()> ring);
  // Sends a message that needs no answer.
  void Tell(const Message& message);

  // Tells the arbiter that the rank makes no more calls. It does nothing the second time.
  void Leave(const std::string& cause);
  bool has_left() const { return has_left_; }

  void Receive(const Message& answer);
  // Refuses every question, now and later.
  void Disconnect(const std::string& cause);

 private:
  friend class Ballot;
  struct Turn {
    int64_t ballot;
    std::function<void()> ring;
  };

  World world_;
  std::function<void()> on_nudge_;
  std::function<void(const Message&)> send_;

  std::atomic<bool> has_left_ = false;

  std::mutex mutex_;
  int64_t latest_ballot_ = 0;
  // The ballots that still wait for a final verdict. Each removes itself when it is destroyed.
  std::map<int64_t, Ballot*> open_;
  std::deque<Turn> turns_;
  // Why some rank will never launch the programs of a serial number.
  std::map<int64_t, std::string> abandoned_;
  std::string first_news_;
  std::string disconnection_;
};
using DelegateRef = std::shared_ptr<Delegate>;

}  // namespace torch_tpu::vote
