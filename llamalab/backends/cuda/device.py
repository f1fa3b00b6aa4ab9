"""The card, through NVIDIA's driver: memory, copies, launches and graphs.

All work goes into one *stream*, a queue that the GPU empties in order while Python runs on ahead. Only a
copy to the host, or a large copy from it, waits for the GPU.

The card can reach only *pinned* host memory, which the operating system never moves. Small copies pass
through a pinned *staging* buffer of our own. That is about twice as fast as the driver's way, and an upload
can then stay in the queue while its source changes.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab._integers import round_up
from llamalab.backends.cuda import compiler, ptx
from llamalab.backends.cuda.compiler import Launch

Attribute = driver.CUdevice_attribute
MOST_SHARED_BYTES = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
STAGING_BYTES, LARGEST_STAGED = 2**23, 2**21


def call(function: Callable[..., Any], *args: Any) -> Any:
    """The driver answers with a status, and then its results."""
    status, *results = function(*args)
    if status:
        raise LlamalabError(f"The GPU's driver answered {function.__name__} with {status.name}.")
    return results[0] if len(results) == 1 else results


class Device:
    def __init__(self) -> None:
        call(driver.cuInit, 0)
        self.handle = call(driver.cuDeviceGet, 0)
        self.name = call(driver.cuDeviceGetName, 128, self.handle).partition(b"\0")[0].decode()
        self.capability = (
            self.attribute(Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            self.attribute(Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        )
        ptx.target = self.capability
        self.has_dependent_launch = call(driver.cuDriverGetVersion) >= 12030  # in graphs, since CUDA 12.3
        self.context = call(driver.cuDevicePrimaryCtxRetain, self.handle)  # the one that Numba uses too
        self.stream = self.new_stream()
        self.staging = int(self.do(driver.cuMemAllocHost, STAGING_BYTES))
        self.staging_used, self.staging_lock = 0, threading.Lock()
        self.functions: dict[Any, tuple[Any, bool]] = {}
        self.uploaded = self.downloaded = 0  # bytes so far

    def attribute(self, which: Any) -> int:
        return call(driver.cuDeviceGetAttribute, which, self.handle)

    def do(self, function: Callable[..., Any], *args: Any) -> Any:
        call(driver.cuCtxSetCurrent, self.context)  # each Python thread must say which card it means
        return call(function, *args)

    def new_stream(self) -> Any:
        return self.do(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def release_with(self, owner: object, release: Callable[..., Any], handle: Any) -> None:
        def finish() -> None:
            with suppress(LlamalabError):  # a card that has failed has nothing left to release
                self.wait()
                self.do(release, handle)

        weakref.finalize(owner, finish).atexit = False

    def free_and_total(self) -> tuple[int, int]:
        return tuple(self.do(driver.cuMemGetInfo))

    def allocate(self, nbytes: int, owner: object) -> int:
        """The address of new memory, which is freed when `owner` is."""
        try:
            address = int(self.do(driver.cuMemAlloc, max(nbytes, 1)))
        except LlamalabError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            raise LlamalabError(
                f"The {self.name} has no room for another {size_text(nbytes)}. Delete models and caches that "
                'you no longer need, or load with a smaller context or with backend="numba".'
            ) from None
        self.release_with(owner, driver.cuMemFree, address)
        return address

    def upload(self, address: int, array: np.ndarray) -> None:
        """Queue a copy of a contiguous array, which the caller may change as soon as this returns."""
        self.uploaded += array.nbytes
        if array.nbytes > LARGEST_STAGED:
            self.do(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.stream)
            self.wait()
            return
        with self.staging_lock:
            staged = self._take_staging(array.nbytes)
            ctypes.memmove(staged, array.ctypes.data, array.nbytes)
            self.do(driver.cuMemcpyHtoDAsync, address, staged, array.nbytes, self.stream)

    def download(self, array: np.ndarray, address: int) -> None:
        self.downloaded += array.nbytes
        if array.nbytes > LARGEST_STAGED:
            self.do(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self.stream)
            self.wait()
            return
        with self.staging_lock:
            staged = self._take_staging(array.nbytes)
            self.do(driver.cuMemcpyDtoHAsync, staged, address, array.nbytes, self.stream)
            self.wait()
            ctypes.memmove(array.ctypes.data, staged, array.nbytes)
            self.staging_used = 0  # every copy has finished

    def _take_staging(self, nbytes: int) -> int:
        """The address of staging memory that no copy in the queue is using."""
        if self.staging_used + nbytes > STAGING_BYTES:
            self.wait()
            self.staging_used = 0
        address = self.staging + self.staging_used
        self.staging_used += round_up(nbytes, 256)
        return address

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.do(driver.cuMemcpyDtoDAsync, target, source, nbytes, self.stream)

    def clear(self, address: int, nbytes: int) -> None:
        self.do(driver.cuMemsetD8Async, address, 0, nbytes, self.stream)

    def wait(self) -> None:
        self.do(driver.cuStreamSynchronize, self.stream)

    def function(self, launch: Launch) -> tuple[Any, bool]:
        """The kernel, compiled and loaded; and whether it takes a programmatic dependent launch."""
        key = launch.variant()
        if key not in self.functions:
            name, dependent_launch, cubin = compiler.binary(key, self.capability)
            module = self.do(driver.cuModuleLoadData, cubin)
            function = self.do(driver.cuModuleGetFunction, module, name.encode())
            self.do(driver.cuFuncSetAttribute, function, MOST_SHARED_BYTES, launch.shared_bytes)
            self.functions[key] = function, dependent_launch
        return self.functions[key]

    def launch(self, launch: Launch, stream: Any = None) -> None:
        function, dependent_launch = self.function(launch)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = (*launch.block, 1, 1)[:3]
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = self.stream if stream is None else stream
        if dependent_launch and self.has_dependent_launch:
            config.attrs, config.numAttrs = [_dependent_launch()], 1
        # The driver wants a list of the arguments' addresses.
        words = np.array([*_words(launch.args)], np.int64)
        addresses = words.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
        self.do(driver.cuLaunchKernelEx, config, function, addresses.ctypes.data, 0)

    def load(self, launches: list[Launch]) -> None:
        """Have all these kernels ready. Those that are new are compiled side by side."""
        compiler.compile_side_by_side({*map(Launch.variant, launches)} - {*self.functions}, self.capability)
        for launch in launches:
            self.function(launch)

    def graph(self, launches: list[Launch]) -> Callable[[], None]:
        """Note the launches down without running them. The result runs them all, for the price of one."""
        self.load(launches)
        stream = self.new_stream()
        self.do(
            driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            for launch in launches:
                self.launch(launch, stream)
        finally:
            graph = self.do(driver.cuStreamEndCapture, stream)
            self.do(driver.cuStreamDestroy, stream)
        executable = self.do(driver.cuGraphInstantiate, graph, 0)
        self.do(driver.cuGraphDestroy, graph)

        def replay() -> None:
            self.do(driver.cuGraphLaunch, executable, self.stream)

        self.release_with(replay, driver.cuGraphExecDestroy, executable)
        return replay


def _words(args: tuple[Any, ...]) -> Iterator[int]:
    for arg in args:
        if isinstance(arg, tuple):
            yield from _words(arg)
        elif isinstance(arg, float):
            yield struct.unpack("i", np.float32(arg).tobytes())[0]
        else:
            yield arg if isinstance(arg, int) else 0 if arg is None else arg.address


@cache
def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
