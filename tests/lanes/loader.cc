// The shared library that the device loads. gloo_plugin.py points `pjrt_api` at its own table.

#include <array>
#include <cstddef>
#include <utility>

// These are from Python's stable ABI, so that building this file needs no headers of Python.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int state);
void PyErr_Fetch(void** type, void** value, void** traceback);
void PyErr_Restore(void* type, void* value, void* traceback);
}

namespace {

using Entry = void* (*)(void*);
constexpr size_t kMostEntries = 64;
std::array<Entry, kMostEntries> entries;

// A tensor may be freed while an exception is on its way, and ctypes would clear that exception.
template <size_t kIndex>
void* CallKeepingException(void* arguments) {
  int state = PyGILState_Ensure();
  void *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  void* error = entries[kIndex](arguments);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  return error;
}

template <size_t... kIndices>
std::array<Entry, kMostEntries> Wrappers(std::index_sequence<kIndices...> /*indices*/) {
  return {CallKeepingException<kIndices>...};
}

}  // namespace

// Returns a function that calls `entry`, and leaves Python's pending exception as it is.
extern "C" Entry KeepingException(Entry entry) {
  static size_t count = 0;
  entries.at(count) = entry;
  return Wrappers(std::make_index_sequence<kMostEntries>())[count++];
}

extern "C" {

const void* pjrt_api = nullptr;

const void* GetPjrtApi() { return pjrt_api; }
}
