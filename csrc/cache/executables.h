#pragma once

#include <c10/util/Exception.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/activity.h"
#include "base/hash.h"
#include "pjrt/executable.h"

namespace torch_tpu::cache {

using ExecutableRef = std::shared_ptr<const pjrt::Executable>;
using Pending = std::shared_future<ExecutableRef>;

// A program needs the compiler, after the user has said that none may.
class CompilationForbidden : public c10::Error {
 public:
  explicit CompilationForbidden(const Note& why);
};

// Returns the program's executable, with a replica or a partition on each of these chips: from
// memory, else from disk, else from the compiler. Only the cache keeps executables alive between
// runs, so callers remember them by `text_hash`.
ExecutableRef GetOrCompile(const std::string& stablehlo, const Hash& text_hash,
                           const Dims& device_ids, const Note& why);

// Starts to compile a program that will soon be needed, beside a few others. The result is not
// valid if the disk has the program, or if compiling is forbidden. It does not wait.
Pending CompileAhead(const std::string& stablehlo, const Hash& text_hash, const Dims& device_ids);
ExecutableRef Await(const Pending& pending, const Note& why);

// After Ctrl-C, a compilation goes on with nobody waiting for it.
bool IsCompiling();

// Returns null if the executable has left memory.
ExecutableRef Find(const Hash& text_hash, std::span<const int64_t> device_ids);

// A loaded executable takes device memory. This unloads those that nobody holds, and returns
// whether there were any. It spares an executable that is in steady use and has been unloaded once
// before.
bool ReleaseIdleExecutables();
void ForgetExecutables();

// For tests and tools: saves the text of every new program in `directory`.
void SaveProgramsIn(std::optional<std::filesystem::path> directory);

}  // namespace torch_tpu::cache
