"""A PJRT plugin over jaxlib's CPU client, whose XLA collectives reach other processes by Gloo.

As on a TPU, each process has one device, the devices' ids do not follow the ranks, and a device
runs its programs in order while the host goes on. jaxlib does not take a launch id, so the plugin
itself refuses a launch whose id is 0, or whose id or program differs between its devices.
"""

import ctypes
import itertools
import json
import math
import os
import queue
import re
import threading
import traceback
import zlib
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import ml_dtypes
import numpy as np
import pjrt_header
import torch
from jaxlib import _jax, xla_client

TIMEOUT_SECONDS = 180
# The position of a dtype is its number in PJRT_Buffer_Type.
DTYPES = [None, "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
DTYPES += [ml_dtypes.bfloat16, "c8", "c16", ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
RESOURCE_EXHAUSTED, INTERNAL_ERROR = 8, 13
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory, as the test has asked"
# The handle of the client, and of any event that is ready from the start.
STATELESS = 1
GROUPS = re.compile(r"(?:replica_groups|source_target_pairs) = dense<(\[.*?\])>")
PARAMETERS = re.compile(r"@main\((.*)")
ENTRY = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
EVENT_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


@dataclass
class Executable:
    loaded: Any
    result_count: int
    # The positions of the arguments whose memory the results may take.
    aliased: set[int]
    # The ids of the devices in each group with which this device has a collective.
    groups: list[tuple[int, ...]]
    checksum: int


@dataclass(slots=True)
class Buffer:
    ready: Future
    array: Any = None
    is_donated: bool = False


def words(address, count):
    """Returns a view of a C array of pointers or 64-bit integers."""
    return (ctypes.c_int64 * count).from_address(address) if count else []


def host_bytes(address, count):
    """Returns a view of the host's memory."""
    return np.frombuffer((ctypes.c_char * count).from_address(address or 0), np.uint8)


def assigned_ids(options):
    """Returns the device id of each replica. jaxlib shows them only in the assignment's text."""
    listed = re.search(r"Computation0\{([\d ]+)\}", repr(options.device_assignment))[1]
    return [int(number) for number in listed.split()]


def groups_of(device_id, replica_ids, stablehlo):
    groups = {
        tuple(sorted(replica_ids[replica] for replica in group))
        for listed in set(GROUPS.findall(stablehlo))
        for group in json.loads(listed)
    }
    return sorted(group for group in groups if device_id in group)


def aliased_arguments(stablehlo):
    parameters = PARAMETERS.search(stablehlo)[1].split("%")[1:]
    return {index for index, text in enumerate(parameters) if "tf.aliasing_output" in text}


def settle(future, work):
    try:
        work()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(None)


class Plugin:
    """Each method with the name of a PJRT function implements it, and gets its argument struct."""

    def __init__(self, coordinator, node, nodes):
        jax.config.update("jax_enable_x64", True)
        self.store = _jax.get_distributed_runtime_client(
            coordinator, node, init_timeout=TIMEOUT_SECONDS, shutdown_on_destruction=False
        )
        self.store.connect()
        gloo = _jax.make_gloo_tcp_collectives(self.store, hostname="127.0.0.1")
        self.client = xla_client.make_cpu_client(
            distributed_client=self.store,
            node_id=node,
            num_nodes=nodes,
            collectives=gloo,
            num_devices=1,
        )
        (self.device,) = self.client.local_devices()
        self.devices = {device.id: device for device in self.client.devices()}
        # How many launches of each group of devices have been checked.
        self.launches = Counter()
        # A benchmark turns this off, because the check is a round trip to the coordinator.
        self.checks_launches = True
        # A test replaces these to choose the executables that run out of memory: in the call that
        # launches them, or later on the device.
        self.fails_at_launch = self.fails_on_device = lambda executable: False
        self._ready = Future()
        self._ready.set_result(None)
        self._objects = {STATELESS: self._ready}
        self._handles = itertools.count(STATELESS + 1)
        self._device_handles = {key: self._hold(device) for key, device in self.devices.items()}
        # C holds pointers into these objects.
        self._lasting = []
        self._executions = queue.SimpleQueue()
        # Python stops a thread pool before the exit handlers, which still launch programs.
        threading.Thread(target=self._be_device, daemon=True).start()

    def install(self, loader):
        """Makes this the plugin that the device starts. `loader` is loader.cc as a library."""
        api, library = pjrt_header.new_api(), ctypes.CDLL(loader)
        library.KeepingException.restype = ctypes.c_void_p
        for name in pjrt_header.FUNCTIONS:
            if hasattr(self, name):
                setattr(api, name, library.KeepingException(self._address_of_entry(name)))
        ctypes.c_void_p.in_dll(library, "pjrt_api").value = self._address_of(api)
        os.environ["TORCH_TPU_PLUGIN"] = str(loader)

    def check_launch(self, groups, launch_id, checksum):
        self.launches.update(groups)
        keys = {group: f"launch/{group}/{self.launches[group]}" for group in groups}
        for key in keys.values():
            self.store.key_value_set(f"{key}/{self.device.id}", f"{launch_id} {checksum}")
        for group, key in keys.items():
            launches = [
                self.store.blocking_key_value_get(f"{key}/{member}", TIMEOUT_SECONDS * 1000).split()
                for member in group
            ]
            launch_ids, checksums = zip(*launches, strict=True)
            if "0" in launch_ids:
                raise ValueError(f"a collective has the launch id 0 on one of the devices {group}")
            if len(set(launch_ids)) > 1:
                raise ValueError(f"the launch ids {launch_ids} differ on the devices {group}")
            if len(set(checksums)) > 1:
                raise ValueError(f"the programs differ on the devices {group}")

    def _be_device(self):
        while True:
            settle(*self._executions.get())

    def _execute(self, executable, launch_id, arguments, kept, results):
        for argument in arguments:
            if argument.array is None:
                argument.ready.result()
        if self.fails_on_device(executable):
            raise MemoryError(OUT_OF_MEMORY)
        if self.checks_launches:
            self.check_launch(executable.groups, launch_id, executable.checksum)
        arrays = [argument.array for argument in arguments]
        # jaxlib donates every aliased argument, so it gets a copy of one that has to be kept.
        for index in kept:
            arrays[index] = self._put(arrays[index])
        outputs = executable.loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
        # All results of a program become ready, or fail, together.
        if outputs:
            outputs[0][0].block_until_ready()
        for result, (array,) in zip(results, outputs, strict=True):
            result.array = array

    def _put(self, array):
        """jaxlib may go on using the memory that it is given, so it gets a copy."""
        return jax.device_put(np.array(array), self.device)

    def _address_of_entry(self, name):
        method, struct = getattr(self, name), pjrt_header.struct(f"{name}_Args")

        # The device may call the plugin from within a compiled function.
        @torch.compiler.disable
        def call(address):
            try:
                method(struct.from_address(address))
            except Exception as error:
                return self._hold_error(error)
            return None

        self._lasting.append(entry := ENTRY(call))
        return ctypes.cast(entry, ctypes.c_void_p)

    def _hold(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def _hold_error(self, error):
        if error is None:
            return None
        if isinstance(error, MemoryError):
            return self._hold((RESOURCE_EXHAUSTED, str(error)))
        return self._hold((INTERNAL_ERROR, "".join(traceback.format_exception(error))))

    def _address_of(self, value):
        self._lasting.append(value)
        return ctypes.addressof(value)

    def _set_text(self, args, field, text):
        setattr(args, field, self._address_of(ctypes.create_string_buffer(text.encode())))
        setattr(args, f"{field}_size", len(text.encode()))

    def _set_devices(self, args, field, device_ids):
        handles = [self._device_handles[device_id] for device_id in device_ids]
        setattr(args, field, self._address_of((ctypes.c_int64 * len(handles))(*handles)))
        setattr(args, f"num_{field}", len(handles))

    def _do_nothing(self, args):
        pass

    Plugin_Initialize = Client_Destroy = Executable_Destroy = _do_nothing

    def Error_Message(self, args):
        self._set_text(args, "message", self._objects[args.error][1])

    def Error_GetCode(self, args):
        args.code = self._objects[args.error][0]

    def Error_Destroy(self, args):
        self._objects.pop(args.error, None)

    def Event_IsReady(self, args):
        args.is_ready = self._objects[args.event].done()

    def Event_Await(self, args):
        self._objects[args.event].result()

    def Event_OnReady(self, args):
        callback, user_arg = EVENT_CALLBACK(args.callback), args.user_arg
        self._objects[args.event].add_done_callback(
            lambda event: callback(self._hold_error(event.exception()), user_arg)
        )

    def Event_Destroy(self, args):
        if args.event != STATELESS:
            del self._objects[args.event]

    def Client_Create(self, args):
        args.client = STATELESS

    def Client_PlatformName(self, args):
        # Under the name "cpu", the device would not send collectives between processes to XLA.
        self._set_text(args, "platform_name", "jaxlib")

    def Client_PlatformVersion(self, args):
        self._set_text(args, "platform_version", jax.__version__)

    def Client_Devices(self, args):
        self._set_devices(args, "devices", self.devices)

    def Client_AddressableDevices(self, args):
        self._set_devices(args, "addressable_devices", [self.device.id])

    def Device_GetDescription(self, args):
        args.device_description = args.device

    def DeviceDescription_Id(self, args):
        args.id = self._objects[args.device_description].id

    def DeviceDescription_Kind(self, args):
        self._set_text(args, "device_kind", "jaxlib's CPU (not a TPU)")

    def Client_Compile(self, args):
        program = pjrt_header.struct("Program").from_address(args.program)
        stablehlo = ctypes.string_at(program.code, program.code_size).decode()
        serialized = ctypes.string_at(args.compile_options, args.compile_options_size)
        options = xla_client.CompileOptions.ParseFromString(serialized)
        # The device asks this only of the platform "cpu". Otherwise maximum and minimum drop NaN.
        keep_nan = ("xla_cpu_enable_fast_min_max", False)
        options.env_option_overrides = [*options.env_option_overrides, keep_nan]
        replica_ids = assigned_ids(options)
        devices = xla_client.DeviceList(tuple(self.devices[key] for key in replica_ids))
        loaded = self.client.compile_and_load(stablehlo, devices, options)
        executable = Executable(
            loaded,
            result_count=len(loaded.get_output_layouts()),
            aliased=aliased_arguments(stablehlo),
            groups=groups_of(self.device.id, replica_ids, stablehlo),
            checksum=zlib.crc32(stablehlo.encode()),
        )
        args.executable = self._hold(executable)

    def LoadedExecutable_GetExecutable(self, args):
        args.executable = args.loaded_executable

    def Executable_NumOutputs(self, args):
        args.num_outputs = self._objects[args.executable].result_count

    def LoadedExecutable_Destroy(self, args):
        del self._objects[args.executable]

    def LoadedExecutable_Execute(self, args):
        executable = self._objects[args.executable]
        if self.fails_at_launch(executable):
            raise MemoryError(OUT_OF_MEMORY)
        options = pjrt_header.struct("ExecuteOptions").from_address(args.options)
        handles = words(words(args.argument_lists, 1)[0], args.num_args)
        arguments = [self._objects[handle] for handle in handles]
        if any(argument.is_donated for argument in arguments):
            raise ValueError("an argument has been donated to an earlier program")
        kept = executable.aliased.intersection(
            words(options.non_donatable_input_indices, options.num_non_donatable_input_indices)
        )
        for index in executable.aliased - kept:
            arguments[index].is_donated = True

        done = Future()
        results = [Buffer(done) for _ in range(executable.result_count)]
        words(words(args.output_lists, 1)[0], len(results))[:] = [*map(self._hold, results)]
        words(args.device_complete_events, 1)[0] = self._hold(done)
        work = partial(self._execute, executable, options.launch_id, arguments, kept, results)
        self._executions.put((done, work))

    def Client_BufferFromHostBuffer(self, args):
        shape, dtype = list(words(args.dims, args.num_dims)), np.dtype(DTYPES[args.type])
        content = host_bytes(args.data, math.prod(shape) * dtype.itemsize)
        args.buffer = self._hold(Buffer(self._ready, self._put(content.view(dtype).reshape(shape))))
        args.done_with_host_buffer = STATELESS

    def Buffer_ToHostBuffer(self, args):
        buffer, target, done = (
            self._objects[args.src],
            host_bytes(args.dst, args.dst_size),
            Future(),
        )

        def copy():
            buffer.ready.result()
            target[:] = np.asarray(buffer.array).reshape(-1).view(np.uint8)

        buffer.ready.add_done_callback(lambda _: settle(done, copy))
        args.event = self._hold(done)

    def Buffer_ReadyEvent(self, args):
        args.event = self._hold(self._objects[args.buffer].ready)

    def Buffer_IsDeleted(self, args):
        args.is_deleted = self._objects[args.buffer].is_donated

    def Buffer_Destroy(self, args):
        del self._objects[args.buffer]
