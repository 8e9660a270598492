#pragma once

#include "signature.h"

// Executables, which check their arguments against the types that they were compiled for.
namespace strict {

struct Program {
  Program(Signature signature, PJRT_LoadedExecutable* loaded)
      : signature(std::move(signature)), loaded(loaded) {
    auto own = CPU_CALL(LoadedExecutable_AddressableDevices, .executable = loaded);
    devices.assign(own.addressable_devices, own.addressable_devices + own.num_addressable_devices);
    unloaded = CPU_CALL(LoadedExecutable_GetExecutable, .loaded_executable = loaded).executable;
    FailureOf([&] { stats = CPU_CALL(Executable_GetCompiledMemoryStats, .executable = unloaded); });
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() {
    FailureOf([&] {
      CPU_CALL(Executable_Destroy, .executable = unloaded);
      CPU_CALL(LoadedExecutable_Destroy, .executable = loaded);
    });
  }

  Signature signature;
  PJRT_LoadedExecutable* loaded;
  PJRT_Executable* unloaded;
  // A portable program has no devices of its own.
  std::vector<PJRT_Device*> devices;
  // The sizes on each device.
  PJRT_Executable_GetCompiledMemoryStats_Args stats{};
};
using ProgramRef = std::shared_ptr<const Program>;

// One type serves for both loaded and unloaded executables.
struct Executable {
  ProgramRef program;
  Counted<&Numbers::live_executables> counted;
};

template <typename Handle>
Handle* NewExecutable(ProgramRef program) {
  return reinterpret_cast<Handle*>(new Executable{std::move(program)});
}

inline const ProgramRef& ProgramOf(const void* executable) {
  Require(executable, "an executable is null");
  return static_cast<const Executable*>(executable)->program;
}

inline void Compile(PJRT_Client_Compile_Args& args) {
  Require(args.program->struct_size == PJRT_Program_STRUCT_SIZE,
          "a program has the wrong struct_size");
  std::string_view text(args.program->code, args.program->code_size);
  Signature signature(std::string(text.substr(0, text.find('\n'))));
  Pause(numbers.compile_microseconds);
  Check(cpu->PJRT_Client_Compile(&args));
  auto program = std::make_shared<Program>(signature, args.executable);
  Require(CPU_CALL(Executable_NumPartitions, .executable = program->unloaded).num_partitions ==
              signature.mesh.size(),
          "a program and its options differ in the number of partitions");
  // Like libtpu, the compiler refuses a program that would not fit even on an empty device.
  const auto& stats = program->stats;
  int64_t bytes = stats.argument_size_in_bytes + stats.output_size_in_bytes -
                  stats.alias_size_in_bytes + stats.temp_size_in_bytes;
  if (bytes > numbers.bytes_limit)
    throw Failure{PJRT_Error_Code_RESOURCE_EXHAUSTED,
                  "the program needs " + std::to_string(bytes) + " bytes"};
  args.executable = NewExecutable<PJRT_LoadedExecutable>(program);
}

inline void Serialize(PJRT_Executable_Serialize_Args& args) {
  const ProgramRef& program = ProgramOf(args.executable);
  auto inner = CPU_CALL(Executable_Serialize, .executable = program->unloaded);
  auto* bytes = new std::string(program->signature.line + "\n");
  bytes->append(inner.serialized_bytes, inner.serialized_bytes_size);
  inner.serialized_executable_deleter(inner.serialized_executable);
  args.serialized_bytes = bytes->data();
  args.serialized_bytes_size = bytes->size();
  args.serialized_executable = reinterpret_cast<PJRT_SerializedExecutable*>(bytes);
  args.serialized_executable_deleter = [](PJRT_SerializedExecutable* own) {
    delete reinterpret_cast<std::string*>(own);
  };
}

inline void Deserialize(PJRT_Executable_DeserializeAndLoad_Args& args) {
  std::string_view bytes(args.serialized_executable, args.serialized_executable_size);
  std::string line(bytes.substr(0, bytes.find('\n')));
  bytes.remove_prefix(line.size() + 1);
  auto inner =
      CPU_CALL(Executable_DeserializeAndLoad, .client = args.client,
               .serialized_executable = bytes.data(), .serialized_executable_size = bytes.size());
  args.loaded_executable = NewExecutable<PJRT_LoadedExecutable>(
      std::make_shared<Program>(Signature(line), inner.loaded_executable));
}

// One device's share of an execution.
struct Share {
  std::vector<ArrayRef> arguments;
  std::vector<ArrayRef> results;
  std::shared_ptr<Memory> scratch;
};

// A null `device` runs the program on all of its own devices.
inline void Run(const Program& program, PJRT_Device* device, const std::vector<Share>& shares,
                const std::vector<int64_t>& kept) {
  size_t count = shares.size();
  std::vector<std::vector<PJRT_Buffer*>> inputs(count), outputs(count);
  std::vector<PJRT_Buffer* const*> input_lists;
  std::vector<PJRT_Buffer**> output_lists;
  for (size_t d = 0; d < count; ++d) {
    for (const ArrayRef& argument : shares[d].arguments) {
      argument->filled->Await();
      inputs[d].push_back(argument->contents);
    }
    outputs[d].resize(shares[d].results.size());
    input_lists.push_back(inputs[d].data());
    output_lists.push_back(outputs[d].data());
  }
  MaybeFail("late_execution");
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .non_donatable_input_indices = kept.data(),
                              .num_non_donatable_input_indices = kept.size()};
  std::vector<PJRT_Event*> done(count);
  CPU_CALL(LoadedExecutable_Execute, .executable = program.loaded, .options = &options,
           .argument_lists = input_lists.data(), .num_devices = count, .num_args = inputs[0].size(),
           .output_lists = output_lists.data(), .device_complete_events = done.data(),
           .execute_device = device);
  std::optional<Failure> failure;
  for (size_t d = 0; d < count; ++d) {
    for (size_t i = 0; i < outputs[d].size(); ++i) shares[d].results[i]->contents = outputs[d][i];
    std::optional<Failure> own = FailureOf([&] { Finish(done[d]); });
    if (!failure) failure = own;
  }
  if (failure) throw Failure(*failure);
}

// Checks one device's arguments, and allocates what the program needs there. `donations` maps an
// argument to the result that takes its memory.
inline Share NewShare(const Program& program, PJRT_Device* device,
                      std::span<PJRT_Buffer* const> buffers,
                      const std::map<size_t, size_t>& donations) {
  const Signature& signature = program.signature;
  Share share;
  auto& [arguments, results, scratch] = share;
  for (PJRT_Buffer* buffer : buffers) {
    ArrayRef array = ArrayOf(buffer);
    Require(array->type == signature.arguments[arguments.size()], "an argument has the wrong type");
    Require(array->device == device, "an argument is on another device");
    arguments.push_back(array);
  }
  results.resize(signature.results.size());
  for (auto [argument, result] : donations) {
    Require(std::ranges::count(buffers, buffers[argument]) == 1,
            "a donated buffer is passed twice");
    results[result] =
        std::make_shared<Array>(signature.results[result], device, arguments[argument]->memory);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i]) results[i] = NewArray(signature.results[i], device);
  }
  scratch = std::make_shared<Memory>(device, program.stats.temp_size_in_bytes);
  return share;
}

inline void Execute(PJRT_LoadedExecutable_Execute_Args& args) {
  ProgramRef program = ProgramOf(args.executable);
  const Signature& signature = program->signature;
  PJRT_Device* device = args.execute_device;
  Require(!device || signature.mesh.size() == 1, "a partitioned program is run on one device");
  std::vector<PJRT_Device*> devices = device ? std::vector{device} : program->devices;
  Require(!devices.empty() && args.num_devices == devices.size(),
          "a program is run on too few or too many devices");
  Require(args.options->struct_size == PJRT_ExecuteOptions_STRUCT_SIZE,
          "the options have the wrong struct_size");
  Require(args.num_args == signature.arguments.size(),
          "a program gets too few or too many arguments");

  const int64_t* first_kept = args.options->non_donatable_input_indices;
  std::vector<int64_t> kept(first_kept, first_kept + args.options->num_non_donatable_input_indices);
  std::map<size_t, size_t> donations = signature.aliases;
  for (int64_t argument : kept) donations.erase(argument);

  // No device gives up a buffer until every device has found room.
  std::vector<Share> shares;
  std::vector<std::vector<ArrayRef>> results;
  for (size_t d = 0; d < devices.size(); ++d) {
    shares.push_back(
        NewShare(*program, devices[d], {args.argument_lists[d], args.num_args}, donations));
    results.push_back(shares.back().results);
  }
  for (size_t d = 0; d < devices.size(); ++d) {
    for (auto [argument, result] : donations)
      BufferOf(args.argument_lists[d][argument]).array = nullptr;
  }
  MaybeFail("after_donation");

  OutcomeRef done =
      Later(devices, [=, shares = std::move(shares)] { Run(*program, device, shares, kept); });
  for (size_t d = 0; d < devices.size(); ++d) {
    for (size_t i = 0; i < results[d].size(); ++i) {
      results[d][i]->filled = done;
      args.output_lists[d][i] = NewBuffer(results[d][i]);
    }
    if (args.device_complete_events) args.device_complete_events[d] = NewEvent(done);
  }
}

}  // namespace strict
