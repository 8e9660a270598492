"""A PJRT plugin over jaxlib's CPU client, whose XLA collectives reach other processes by Gloo.

As on a TPU, each process has one device, and the devices' ids do not follow the ranks. Every call
is synchronous, and no buffer is donated. jaxlib does not take a launch id, so the plugin itself
refuses a collective whose id is 0 or differs between its devices.
"""

import ctypes
import itertools
import json
import math
import os
import re
import traceback
from collections import Counter
from dataclasses import dataclass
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
INTERNAL_ERROR = 13
# The handle of the client and of every event, which need no state.
STATELESS = 1
GROUPS = re.compile(r"(?:replica_groups|source_target_pairs) = dense<(\[.*?\])>")
ENTRY = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
EVENT_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


@dataclass
class Executable:
    loaded: Any
    # The ids of the devices that launch the program together. Empty if it has no collective.
    group: tuple[int, ...]


def words(address, count):
    """Returns a view of a C array of pointers or 64-bit integers."""
    return (ctypes.c_int64 * count).from_address(address) if count else []


def assigned_ids(options):
    """Returns the device id of each replica. jaxlib shows them only in the assignment's text."""
    listed = re.search(r"Computation0\{([\d ]+)\}", repr(options.device_assignment))[1]
    return [int(number) for number in listed.split()]


def group_of(device_id, replica_ids, stablehlo):
    if not (found := GROUPS.search(stablehlo)):
        return ()
    groups = [tuple(replica_ids[replica] for replica in group) for group in json.loads(found[1])]
    (own,) = (group for group in groups if device_id in group)
    return own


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
        # How many collectives each group of devices has launched.
        self.launches = Counter()
        self._objects = {}
        self._handles = itertools.count(STATELESS + 1)
        self._device_handles = {key: self._hold(device) for key, device in self.devices.items()}
        # C holds pointers into these objects.
        self._lasting = []

    def install(self, loader):
        """Makes this the plugin that the device starts. `loader` is loader.cc as a library."""
        api = pjrt_header.new_api()
        for name in pjrt_header.FUNCTIONS:
            if hasattr(self, name):
                setattr(api, name, self._address_of_entry(name))
        ctypes.c_void_p.in_dll(ctypes.CDLL(loader), "pjrt_api").value = self._address_of(api)
        os.environ["TORCH_TPU_PLUGIN"] = str(loader)

    def check_launch_id(self, group, launch_id):
        self.launches[group] += 1
        key = f"launch/{'-'.join(map(str, group))}/{self.launches[group]}"
        self.store.key_value_set(f"{key}/{self.device.id}", str(launch_id))
        launch_ids = [
            int(self.store.blocking_key_value_get(f"{key}/{member}", TIMEOUT_SECONDS * 1000))
            for member in group
        ]
        if 0 in launch_ids:
            raise ValueError(f"a collective has the launch id 0 on one of the devices {group}")
        if len(set(launch_ids)) > 1:
            raise ValueError(f"the launch ids {launch_ids} differ on the devices {group}")

    def _address_of_entry(self, name):
        method, struct = getattr(self, name), pjrt_header.struct(f"{name}_Args")

        # The device may call the plugin from within a compiled function.
        @torch.compiler.disable
        def call(address):
            try:
                method(struct.from_address(address))
            except Exception:
                return self._hold(traceback.format_exc())
            return None

        self._lasting.append(entry := ENTRY(call))
        return ctypes.cast(entry, ctypes.c_void_p)

    def _hold(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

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
    Event_Await = Event_Destroy = _do_nothing

    def Error_Message(self, args):
        self._set_text(args, "message", self._objects[args.error])

    def Error_GetCode(self, args):
        args.code = INTERNAL_ERROR

    def Error_Destroy(self, args):
        self._objects.pop(args.error, None)

    def Event_IsReady(self, args):
        args.is_ready = True

    def Event_OnReady(self, args):
        EVENT_CALLBACK(args.callback)(None, args.user_arg)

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
        group = group_of(self.device.id, replica_ids, stablehlo)
        args.executable = self._hold(Executable(loaded, group))

    def LoadedExecutable_GetExecutable(self, args):
        args.executable = args.loaded_executable

    def Executable_NumOutputs(self, args):
        args.num_outputs = len(self._objects[args.executable].loaded.get_output_layouts())

    def LoadedExecutable_Destroy(self, args):
        del self._objects[args.executable]

    def LoadedExecutable_Execute(self, args):
        executable = self._objects[args.executable]
        if executable.group:
            options = pjrt_header.struct("ExecuteOptions").from_address(args.options)
            self.check_launch_id(executable.group, options.launch_id)
        handles = words(words(args.argument_lists, 1)[0], args.num_args)
        # jaxlib may donate an array's memory, so it gets copies.
        arrays = [jax.device_put(self._objects[handle].copy(), self.device) for handle in handles]
        results = executable.loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
        outputs = words(words(args.output_lists, 1)[0], len(results))
        outputs[:] = [self._hold(np.array(result)) for (result,) in results]
        words(args.device_complete_events, 1)[0] = STATELESS

    def Client_BufferFromHostBuffer(self, args):
        shape, dtype = list(words(args.dims, args.num_dims)), np.dtype(DTYPES[args.type])
        content = ctypes.string_at(args.data, math.prod(shape) * dtype.itemsize)
        args.buffer = self._hold(np.frombuffer(content, dtype).reshape(shape))
        args.done_with_host_buffer = STATELESS

    def Buffer_ToHostBuffer(self, args):
        ctypes.memmove(args.dst, self._objects[args.src].tobytes(), args.dst_size)
        args.event = STATELESS

    def Buffer_ReadyEvent(self, args):
        args.event = STATELESS

    def Buffer_IsDeleted(self, args):
        args.is_deleted = False

    def Buffer_Destroy(self, args):
        del self._objects[args.buffer]
