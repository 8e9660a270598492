#pragma once

#include <vector>

#include "base/lru.h"
#include "graph/history.h"
#include "graph/padder.h"
#include "graph/program.h"
#include "graph/queue.h"
#include "graph/splitter.h"

namespace torch_tpu::graph {

// Turns recordings into executions on one device.
class Executor {
 public:
  explicit Executor(int device) : queue_(device), padder_(device) {}

  // Gives a buffer to every slot that a storage still holds. If an op cannot run, its results and
  // those that depend on them get its error instead, which is also thrown.
  //
  // Ctrl-C loses nothing: the executor then takes the recording, for `Resume` to finish.
  void Run(Recording& recording);
  // Call it before anything else that needs the results of earlier recordings.
  void Resume();

  Queue& queue() { return queue_; }

 private:
  class Flush;

  struct Progress {
    int nodes_done = 0;
    bool is_padded = false;
  };

  void Run(Recording& recording, Progress progress);

  Queue queue_;
  Padder padder_;
  Splitter splitter_;
  History history_;
  std::optional<std::pair<Recording, Progress>> interrupted_;
  // A few programs for each piece, which differ in their outputs.
  Lru<std::vector<ProgramRef>> programs_{2048};
};

}  // namespace torch_tpu::graph
