#include "python/interpreter.h"

#include <ATen/Context.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "cache/executables.h"
#include "device/state.h"
#include "pjrt/client.h"

namespace torch_tpu::python {
namespace {

namespace py = pybind11;

struct Facts {
  unsigned long main_thread = 0;
  std::vector<std::string> hidden;
  std::vector<std::string> libraries;
  // Guarded by the GIL.
  std::set<Site> sites;
};

Facts& facts() {
  static auto& instance = *new Facts;
  return instance;
}

bool IsMainThread() { return PyThread_get_thread_ident() == facts().main_thread; }

struct KeyboardInterrupt : py::error_already_set, Interruption {};

// `CheckInterrupt` and `FindSite` run in the middle of the backend's work, so they must run no
// Python code, which could use the device. That rules out the garbage collector, and the user's
// signal handlers, which run once the call is over.
class WithoutCollector {
 public:
  WithoutCollector() = default;
  WithoutCollector(const WithoutCollector&) = delete;
  WithoutCollector& operator=(const WithoutCollector&) = delete;
  ~WithoutCollector() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  py::gil_scoped_acquire gil_;
  bool was_enabled_ = PyGC_Disable() != 0;
};

void CheckInterrupt() {
  if (!IsMainThread() || !Py_IsInitialized()) return;
  WithoutCollector gil;
  py::object signal = py::reinterpret_borrow<py::dict>(PyImport_GetModuleDict())["_signal"];
  bool is_usual = signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
  if (!is_usual || !PyOS_InterruptOccurred()) return;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw KeyboardInterrupt();
}

bool IsUnder(const std::string& file, const std::vector<std::string>& folders) {
  return std::ranges::any_of(folders,
                             [&](const std::string& folder) { return file.starts_with(folder); });
}

std::string FileOf(PyFrameObject* frame) {
  auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  PyObject* name = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  // A file's name need not be valid text.
  return py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(name, "utf-8", "backslashreplace"));
}

const Site* FindSite() {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return nullptr;
  WithoutCollector gil;
  std::optional<Site> library;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr())) {
    if (std::string file = FileOf(frame); !IsUnder(file, facts().hidden)) {
      Site site{file, PyFrame_GetLineNumber(frame)};
      if (!IsUnder(file, facts().libraries)) {
        if (library) site.inside = library->file + ":" + std::to_string(library->line);
        return &*facts().sites.insert(site).first;
      }
      if (!library) library = site;
    }
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return library ? &*facts().sites.insert(*library).first : nullptr;
}

void ShowStatus(const std::string& line) {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return;
  WithoutCollector gil;
  try {
    py::module_::import("torch_tpu._status").attr("show")(line);
  } catch (py::error_already_set& error) {
    // A stream that cannot be written is no reason to stop, but a signal's handler may have run.
    if (error.matches(PyExc_Exception)) return;
    error.restore();
    throw KeyboardInterrupt();
  }
}

void WithoutGil(c10::function_ref<void()> wait) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
  wait();
}

bool IsDeterministic() { return at::globalContext().deterministicAlgorithms(); }

bool must_fail = false;

// The plugin's static objects must not be destroyed under a thread that uses them, and only _exit
// can still change the status.
void ExitEarlyIfNeeded(int status, void* /*unused*/) {
  try {
    if (status == 0 && must_fail) {
      status = 1;
    } else if (device::DeviceState::CloseAll() && !cache::IsCompiling()) {
      return;
    }
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device may be busy.
  }
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

void LendInterpreter(unsigned long main_thread, std::vector<std::string> hidden,
                     std::vector<std::string> libraries) {
  facts() = {main_thread, std::move(hidden), std::move(libraries)};
  interpreter() = {CheckInterrupt, WithoutGil, FindSite, ShowStatus, IsDeterministic};
}

void FailAtExit() { must_fail = true; }

void PrepareExit() {
  if (!pjrt::HasClient() || pjrt::IsForkedChild()) return;
  // Python ends a daemon thread when it asks for the GIL, by an unwinding that C++ aborts on.
  static std::terminate_handler usual = std::set_terminate([] {
    while (!Py_IsInitialized() && !IsMainThread()) pause();
    usual();
  });
  // The latest handler runs first.
  Py_AtExit([] { on_exit(ExitEarlyIfNeeded, nullptr); });
}

}  // namespace torch_tpu::python
