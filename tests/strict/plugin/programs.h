#pragma once

#include "buffers.h"

// Executables, which check their arguments against the types that they were compiled for.
namespace strict {

// What the first line of a program declares.
struct Signature {
  explicit Signature(const std::string& line) {
    size_t arrow = line.find(") -> ");
    for (size_t at = line.find("tensor<"); at != std::string::npos;) {
      size_t next = line.find("tensor<", at + 1);
      std::string text = line.substr(at, next - at);
      if (size_t alias = text.find("aliasing_output = "); alias != std::string::npos)
        aliases[arguments.size()] = std::stoul(text.substr(text.find('=', alias) + 1));
      (at < arrow ? arguments : results).push_back(Parse(text.substr(text.find('<') + 1)));
      at = next;
    }
  }

  static Type Parse(std::string text) {
    Type type{};
    for (; std::isdigit(text[0]); text.erase(0, text.find('x') + 1))
      type.shape.push_back(std::stoll(text));
    for (const auto& [element, spelling] : Elements()) {
      if (text.starts_with(std::string(spelling.name) + ">")) type.element = element;
    }
    return type;
  }

  std::vector<Type> arguments;
  std::vector<Type> results;
  // Maps a donated argument to the result that takes its memory.
  std::map<size_t, size_t> aliases;
};

struct Program {
  Program(const std::string& line, PJRT_LoadedExecutable* loaded)
      : line(line), signature(line), loaded(loaded) {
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

  std::string line;
  Signature signature;
  PJRT_LoadedExecutable* loaded;
  PJRT_Executable* unloaded;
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
  Pause(numbers.compile_microseconds);
  Check(cpu->PJRT_Client_Compile(&args));
  std::string_view text(args.program->code, args.program->code_size);
  auto program =
      std::make_shared<Program>(std::string(text.substr(0, text.find('\n'))), args.executable);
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
  auto* bytes = new std::string(program->line + "\n");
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
      std::make_shared<Program>(line, inner.loaded_executable));
}

inline void Run(const Program& program, PJRT_Device* device, const std::vector<ArrayRef>& arguments,
                const std::vector<int64_t>& kept, const std::vector<ArrayRef>& results) {
  std::vector<PJRT_Buffer*> inputs, outputs(results.size());
  for (const ArrayRef& argument : arguments) {
    argument->filled->Await();
    inputs.push_back(argument->contents);
  }
  MaybeFail("late_execution");
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .non_donatable_input_indices = kept.data(),
                              .num_non_donatable_input_indices = kept.size()};
  PJRT_Buffer* const* input_list = inputs.data();
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* done = nullptr;
  CPU_CALL(LoadedExecutable_Execute, .executable = program.loaded, .options = &options,
           .argument_lists = &input_list, .num_devices = 1, .num_args = inputs.size(),
           .output_lists = &output_list, .device_complete_events = &done, .execute_device = device);
  for (size_t i = 0; i < results.size(); ++i) results[i]->contents = outputs[i];
  Finish(done);
}

inline void Execute(PJRT_LoadedExecutable_Execute_Args& args) {
  ProgramRef program = ProgramOf(args.executable);
  const Signature& signature = program->signature;
  PJRT_Device* device = args.execute_device;
  Require(device && args.num_devices == 1, "this plugin runs on one given device at a time");
  Require(args.options->struct_size == PJRT_ExecuteOptions_STRUCT_SIZE,
          "the options have the wrong struct_size");
  Require(args.num_args == signature.arguments.size(),
          "a program gets too few or too many arguments");

  std::span<PJRT_Buffer* const> buffers(args.argument_lists[0], args.num_args);
  std::vector<ArrayRef> arguments;
  for (PJRT_Buffer* buffer : buffers) {
    ArrayRef array = ArrayOf(buffer);
    Require(array->type == signature.arguments[arguments.size()], "an argument has the wrong type");
    Require(array->device == device, "an argument is on another device");
    arguments.push_back(array);
  }

  const int64_t* first_kept = args.options->non_donatable_input_indices;
  std::vector<int64_t> kept(first_kept, first_kept + args.options->num_non_donatable_input_indices);
  std::vector<PJRT_Buffer*> donated;
  std::vector<ArrayRef> results(signature.results.size());
  for (auto [argument, result] : signature.aliases) {
    if (std::ranges::count(kept, argument) > 0) continue;
    Require(std::ranges::count(buffers, buffers[argument]) == 1,
            "a donated buffer is passed twice");
    donated.push_back(buffers[argument]);
    results[result] =
        std::make_shared<Array>(signature.results[result], device, arguments[argument]->memory);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i]) results[i] = NewArray(signature.results[i], device);
  }
  auto scratch = std::make_shared<Memory>(program->stats.temp_size_in_bytes);
  for (PJRT_Buffer* buffer : donated) BufferOf(buffer).array = nullptr;
  MaybeFail("after_donation");

  OutcomeRef done = Later(device, [=, scratch = std::move(scratch)] {
    Run(*program, device, arguments, kept, results);
  });
  for (size_t i = 0; i < results.size(); ++i) {
    results[i]->filled = done;
    args.output_lists[0][i] = NewBuffer(results[i]);
  }
  if (args.device_complete_events) args.device_complete_events[0] = NewEvent(done);
}

}  // namespace strict
