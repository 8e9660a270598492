// The shared library that the device loads. gloo_plugin.py points `pjrt_api` at its own table.

extern "C" {

const void* pjrt_api = nullptr;

const void* GetPjrtApi() { return pjrt_api; }
}
