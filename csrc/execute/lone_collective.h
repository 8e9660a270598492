#pragma once

#include "execute/task.h"

namespace torch_tpu::execute {

// Runs a recording of one collective as a program of its own. That program's text depends only on
// the call, so it is the same on every rank, whatever else the rank has done.
class LoneCollective final : public Task {
 public:
  LoneCollective(Shared& shared, Recording recording);

  Obstacle Advance() override;
  const CompilationRef& compilation() const override { return compilation_; }
  bool CompileWhileWaiting() override { return false; }
  bool awaits_outcome() const override { return false; }
  const Recording& recording() const override { return recording_; }

 private:
  // Gets the input and the executable ready, and then tells the other ranks.
  Obstacle Prepare();
  Obstacle Flatten();
  // Returns false until `compilation_` is done. Throws if it has failed.
  bool Compile(c10::function_ref<std::pair<std::string, Dims>()> text_and_devices, const char* why);
  Obstacle Launch();
  ExecutionRef Run(Data& result, int launch_id);
  void Offer(const std::string& failure);
  void Fail(const FaultRef& fault);

  Shared& shared_;
  Recording recording_;
  CollectiveCall& call_;
  DataRef input_;
  DataRef output_;
  CompilationRef compilation_;
  vote::BallotRef ballot_;
};

}  // namespace torch_tpu::execute
