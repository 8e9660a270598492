#pragma once

#include <string>
#include <vector>

namespace torch_tpu::python {

// Fills in `interpreter()`. Files under `hidden` are PyTorch's and ours, and those under
// `libraries` are not the user's either.
void LendInterpreter(unsigned long main_thread, std::vector<std::string> hidden,
                     std::vector<std::string> libraries);

// Call it as Python begins to exit, so that threads which are still at work do not crash the
// process.
void PrepareExit();
// Makes the process end with status 1, where it would have ended with 0.
void FailAtExit();

}  // namespace torch_tpu::python
